"""Every way of saving and restoring, behind the same two methods.

A way saves and restores a dict of variables by name, or a `Module` of them. It passes on `options`,
such as `storage_options`.
"""

import tensorkeep as tk


class Way:
    #: Whether it restores into variables, and whether it can save a graph of modules.
    in_place = has_objects = True

    def __repr__(self):
        return type(self).__name__

    def save(self, path, state, **options):
        """Save, replacing any checkpoint at `path`, and return once that is durable."""
        tk.save(path, state, overwrite=True, **options)

    def restore(self, path, state, **options):
        tk.restore(path, state, **options)


class SaveAndRestore(Way):
    pass


class SaveAsync(Way):
    def save(self, path, state, **options):
        tk.save_async(path, state, overwrite=True, **options).result()


class LoadLike(Way):
    in_place = has_objects = False

    def restore(self, path, state, **options):
        like = {name: each.numpy() for name, each in state.items()}
        for name, values in tk.load(path, like=like, **options).items():
            state[name].assign(values)


class Saver(Way):
    has_objects = False

    def saver(self, state, **options):
        return tk.Saver(state, **options)

    def save(self, path, state, **options):
        self.saver(state, **options).save(None, path, write_state=False)

    def restore(self, path, state, **options):
        self.saver(state, **options).restore(None, path)


class OneAtATime(Saver):
    def saver(self, state, **options):
        return tk.Saver(state, builder=tk.BaseSaverBuilder(), **options)


class MultiDeviceSaver(Saver):
    def saver(self, state, **options):
        return tk.MultiDeviceSaver(state, **options)


class Checkpoint(Way):
    def root(self, state):
        return tk.Checkpoint(**state) if isinstance(state, dict) else tk.Checkpoint(state)

    def save(self, path, state, **options):
        self.root(state).write(path, **options)

    def restore(self, path, state, **options):
        self.root(state).read(path, **options).assert_existing_objects_matched()


class Manager(Way):
    asynchronous = False

    def save(self, path, state, **options):
        with tk.CheckpointManager(path, asynchronous=self.asynchronous, **options) as run:
            run.save(1, state, force=True)

    def restore(self, path, state, **options):
        tk.CheckpointManager(path, **options).restore(state)


class AsyncManager(Manager):
    asynchronous = True


WAYS = [
    each()
    for each in (
        *(SaveAndRestore, SaveAsync, LoadLike, Saver, OneAtATime, MultiDeviceSaver),
        *(Checkpoint, Manager, AsyncManager),
    )
]
