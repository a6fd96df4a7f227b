"""Real GPUs. Where a framework has none, its tests are reported as not run."""

import numpy as np
import pytest

import tensorkeep as tk
from tests.support import assert_same, random_tensor

BACKENDS = [pytest.param(name, marks=pytest.mark.gpu(name)) for name in ("torch", "jax")]


@pytest.mark.parametrize("backend", BACKENDS)
class TestOnAGpu:
    @pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
    def test_a_restore_lands_on_it_and_saves_from_it(self, tmp_path, backend, dtype):
        tree = {"large": random_tensor(dtype, (3000, 3000)), "small": random_tensor(dtype, ())}
        tk.save(tmp_path / "a", tree)
        with tk.Session(backend=backend) as sess, tk.device("/gpu:0"):
            made = [tk.Variable(np.zeros_like(value), name=name) for name, value in tree.items()]
            tk.Saver().restore(sess, tmp_path / "a")
            assert all("cpu" not in str(each.value().device).lower() for each in made)
            assert_same(tk.load(tk.Saver().save(sess, tmp_path / "b")), tree)

    def test_a_virtual_device_has_its_limit(self, backend):
        cut = {"virtual_devices": [{"memory_limit_mb": [1, 4]}]}
        config = tk.SessionConfig(gpu_options={"visible_device_list": "0", "experimental": cut})
        with tk.Session(config=config, backend=backend):
            assert tk.Variable(np.zeros(2 << 20, np.uint8), device="/gpu").device.endswith("GPU:1")
            with pytest.raises(tk.ResourceExhaustedError):
                tk.Variable(np.zeros(2 << 20, np.uint8), device="/gpu:0")


@pytest.mark.gpu("torch")
class TestOnAStreamOfTheCallers:
    @pytest.fixture
    def tree(self):
        """Give tensors whose ones are queued behind a long kernel, on a stream that is current."""
        import torch

        tree = {str(n): torch.zeros(3000, 3000, device="cuda").T for n in range(8)}
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(2_000_000_000)
            for each in tree.values():
                each.fill_(1)
            yield tree

    @pytest.mark.parametrize("save", [tk.save, lambda *given: tk.save_async(*given).result()])
    def test_a_save_has_what_was_queued(self, tmp_path, tree, save):
        save(tmp_path / "a", tree)
        assert [each.all() for each in tk.load(tmp_path / "a").values()] == [True] * 8

    def test_a_restore_comes_after_it_and_is_complete(self, tmp_path, tree):
        import torch

        values = random_tensor("float32", (3000, 3000))
        tk.save(tmp_path, dict.fromkeys(tree, values))
        tk.restore(tmp_path, tree)
        assert torch.cuda.current_stream().query()
        for each in (*tree.values(), *tk.load(tmp_path, like=tree).values()):
            assert each.is_cuda
            assert_same(each.cpu().numpy(), values)
