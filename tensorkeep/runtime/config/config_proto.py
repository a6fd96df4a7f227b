"""Declare TensorFlow's ConfigProto message, and read and write it as bytes and text.

Fields that mean nothing here are declared too, since text can be read only by name. Those that
TensorFlow adds later are kept by number. Messages are found by name among all that tensorkeep
declares, so a few have other names here: ParameterValue is TensorFlow's AttrValue.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from tensorkeep import protos
from tensorkeep.errors import InvalidArgumentError, InvalidTypeError

_DECLARATIONS = """
ConfigProto:
  1 map<string,int32> device_count; 2 int32 intra_op_parallelism_threads; 3 int32 placement_period;
  4 repeated string device_filters; 5 int32 inter_op_parallelism_threads; 6 GPUOptions gpu_options;
  7 bool allow_soft_placement; 8 bool log_device_placement; 9 bool use_per_session_threads;
  10 GraphOptions graph_options; 11 int64 operation_timeout_in_ms;
  12 repeated ThreadPoolOptionProto session_inter_op_thread_pool; 13 RPCOptions rpc_options;
  14 ClusterDef cluster_def; 15 bool isolate_session_state; 16 Experimental experimental;
  17 bool share_cluster_devices_in_session; 18 GPUOptions pluggable_device_options;
GPUOptions:
  1 double per_process_gpu_memory_fraction; 2 string allocator_type;
  3 int64 deferred_deletion_bytes; 4 bool allow_growth; 5 string visible_device_list;
  6 int32 polling_active_delay_usecs; 7 int32 polling_inactive_delay_msecs;
  8 bool force_gpu_compatible; 9 GPUExperimental experimental;
GPUExperimental:
  1 repeated VirtualDevices virtual_devices; 2 bool use_unified_memory;
  3 int32 num_dev_to_dev_copy_streams; 4 string collective_ring_order;
  5 bool timestamped_allocator; 7 int32 kernel_tracker_max_interval;
  8 int32 kernel_tracker_max_bytes; 9 int32 kernel_tracker_max_pending;
  10 double internal_fragmentation_fraction; 11 bool use_cuda_malloc_async;
  12 bool disallow_retry_on_allocation_failure; 13 float gpu_host_mem_limit_in_mb;
  14 bool gpu_host_mem_disallow_growth; 15 int32 num_virtual_devices_per_gpu;
  16 int32 gpu_system_memory_size_in_mb; 17 bool populate_pjrt_gpu_client_creation_info;
  18 int32 node_id; 19 StreamMergeOptions stream_merge_options;
VirtualDevices:
  1 packed float memory_limit_mb; 2 packed int32 priority; 3 packed int32 device_ordinal;
StreamMergeOptions:
  1 bool merge_host_to_device_stream; 2 bool merge_device_to_host_stream;
  3 bool merge_device_to_device_stream;
GraphOptions:
  2 bool enable_recv_scheduling; 3 OptimizerOptions optimizer_options; 4 int64 build_cost_model;
  5 bool infer_shapes; 6 bool place_pruned_graph; 7 bool enable_bfloat16_sendrecv;
  8 int32 timeline_step; 9 int64 build_cost_model_after; 10 RewriterConfig rewrite_options;
OptimizerOptions:
  1 bool do_common_subexpression_elimination; 2 bool do_constant_folding; 3 Level opt_level;
  4 bool do_function_inlining; 5 GlobalJitLevel global_jit_level;
  6 int64 max_folded_constant_in_bytes; 7 bool cpu_global_jit;
Level:
  L1=0; L0=-1;
GlobalJitLevel:
  DEFAULT=0; OFF=-1; ON_1=1; ON_2=2;
RewriterConfig:
  1 Toggle layout_optimizer; 2 bool disable_model_pruning; 3 Toggle constant_folding;
  4 MemOptType memory_optimization; 5 AutoParallelOptions auto_parallel;
  6 string memory_optimizer_target_node_name_scope; 7 Toggle arithmetic_optimization;
  8 Toggle dependency_optimization; 9 Toggle loop_optimization; 10 Toggle function_optimization;
  11 Toggle debug_stripper; 12 NumIterationsType meta_optimizer_iterations;
  13 Toggle shape_optimization; 14 Toggle remapping; 15 Toggle scoped_allocator_optimization;
  16 ScopedAllocatorOptions scoped_allocator_opts; 17 int32 min_graph_nodes;
  18 Toggle pin_to_host_optimization; 19 bool disable_meta_optimizer;
  20 int64 meta_optimizer_timeout_ms; 21 bool fail_on_optimizer_errors;
  22 Toggle implementation_selector; 23 Toggle auto_mixed_precision;
  24 Toggle common_subgraph_elimination; 25 Toggle auto_mixed_precision_mkl;
  26 bool experimental_disable_compressed_tensor_optimization;
  27 bool experimental_disable_folding_quantization_emulation; 28 Toggle use_plugin_optimizers;
  29 Toggle auto_mixed_precision_cpu; 30 Toggle experimental_conditional_code_motion;
  31 Toggle auto_mixed_precision_onednn_bfloat16; 32 bool disable_tfg_optimizer;
  50 CpuLayout cpu_layout_conversion; 100 repeated string optimizers;
  200 repeated CustomGraphOptimizer custom_optimizers;
  300 VerifierConfig inter_optimizer_verifier_config;
  301 VerifierConfig post_optimization_verifier_config;
Toggle:
  DEFAULT=0; ON=1; OFF=2; AGGRESSIVE=3; EXPERIMENTAL_MLIR=4; EXPERIMENTAL_BOTH=5;
MemOptType:
  DEFAULT_MEM_OPT=0; NO_MEM_OPT=1; MANUAL=2; SWAPPING_HEURISTICS=4; RECOMPUTATION_HEURISTICS=5;
  SCHEDULING_HEURISTICS=6; HEURISTICS=3;
AutoParallelOptions:
  1 bool enable; 2 int32 num_replicas;
NumIterationsType:
  DEFAULT_NUM_ITERS=0; ONE=1; TWO=2;
ScopedAllocatorOptions:
  1 repeated string enable_op;
CpuLayout:
  NO_CONVERSION_ON_CPU=0; NCHW_TO_NHWC=1; NHWC_TO_NCHW=2;
CustomGraphOptimizer:
  1 string name; 2 map<string,ParameterValue> parameter_map;
ParameterValue:
  1 ListValue list; 2 bytes s; 3 int64 i; 4 float f; 5 bool b; 6 DataType type;
  7 TensorShapeProto shape; 8 TensorProto tensor; 9 string placeholder; 10 NameAttrList func;
ListValue:
  2 repeated bytes s; 3 packed int64 i; 4 packed float f; 5 packed bool b; 6 packed DataType type;
  7 repeated TensorShapeProto shape; 8 repeated TensorProto tensor; 9 repeated NameAttrList func;
NameAttrList:
  1 string name; 2 map<string,ParameterValue> attr;
TensorShapeProto:
  2 repeated NamedDim dim; 3 bool unknown_rank;
NamedDim:
  1 int64 size; 2 string name;
TensorProto:
  1 DataType dtype; 2 TensorShapeProto tensor_shape; 3 int32 version_number; 4 bytes tensor_content;
  5 packed float float_val; 6 packed double double_val; 7 packed int32 int_val;
  8 repeated bytes string_val; 9 packed float scomplex_val; 10 packed int64 int64_val;
  11 packed bool bool_val; 12 packed double dcomplex_val; 13 packed int32 half_val;
  14 repeated ResourceHandleProto resource_handle_val;
  15 repeated VariantTensorDataProto variant_val; 16 packed uint32 uint32_val;
  17 packed uint64 uint64_val; 18 bytes float8_val;
ResourceHandleProto:
  1 string device; 2 string container; 3 string name; 4 uint64 hash_code; 5 string maybe_type_name;
  6 repeated DtypeAndShape dtypes_and_shapes;
DtypeAndShape:
  1 DataType dtype; 2 TensorShapeProto shape;
VariantTensorDataProto:
  1 string type_name; 2 bytes metadata; 3 repeated TensorProto tensors;
VerifierConfig:
  1 int64 verification_timeout_in_ms; 2 VerifierToggle structure_verifier;
VerifierToggle:
  DEFAULT=0; ON=1; OFF=2;
ThreadPoolOptionProto:
  1 int32 num_threads; 2 string global_name;
RPCOptions:
  1 bool use_rpc_for_inprocess_master; 2 string compression_algorithm; 3 int32 compression_level;
  4 bool cache_rpc_response; 5 bool disable_session_connection_sharing;
  6 int32 num_channels_per_target;
ClusterDef:
  1 repeated JobDef job;
JobDef:
  1 string name; 2 map<int32,string> tasks;
Experimental:
  1 string collective_group_leader; 3 string executor_type; 4 int32 recv_buf_max_chunk;
  5 bool use_numa_affinity; 6 bool collective_deterministic_sequential_execution;
  7 bool collective_nccl; 8 bool share_session_state_in_clusterspec_propagation;
  9 bool disable_thread_spinning; 10 bool share_cluster_devices_in_session;
  11 SessionMetadata session_metadata; 12 bool optimize_for_static_graph;
  13 bool enable_mlir_bridge; 14 bool disable_output_partition_graphs;
  15 int64 xla_fusion_autotuner_thresh; 16 bool enable_mlir_graph_optimization;
  17 MlirBridgeRollout mlir_bridge_rollout; 18 bool use_tfrt;
  21 bool disable_functional_ops_lowering; 22 bool xla_prefer_single_graph_cluster;
  23 CoordinationServiceConfig coordination_config; 24 bool disable_optimize_for_static_graph;
  26 bool disable_eager_executor_streaming_enqueue; 27 bool enable_multi_host;
  28 int32 backend_server_port; 29 bool target_tpu; 30 bool target_gpu;
  31 int32 stream_merge_threshold; 32 bool tfrt_use_ifrt;
  33 bool finalize_function_library_runtime; 34 bool finalize_resource_manager;
  35 string tf2xla_dump_dir; 36 bool online_cost_analysis;
SessionMetadata:
  1 string name; 2 int64 version;
MlirBridgeRollout:
  MLIR_BRIDGE_ROLLOUT_UNSPECIFIED=0; MLIR_BRIDGE_ROLLOUT_ENABLED=1; MLIR_BRIDGE_ROLLOUT_DISABLED=2;
CoordinationServiceConfig:
  1 string service_type; 2 string service_leader; 3 bool enable_health_check;
  4 int64 cluster_register_timeout_in_ms; 5 int64 heartbeat_timeout_in_ms;
  7 int64 shutdown_barrier_timeout_in_ms; 8 bool agent_destruction_without_shutdown;
  9 repeated string recoverable_jobs; 10 repeated CoordinatedJob coordinated_job_list;
  11 bool allow_new_incarnation_to_reconnect; 12 bool force_disable;
  13 bool poll_for_error_from_service_at_startup; 14 bool cluster_register_with_barrier;
CoordinatedJob:
  1 string name; 2 int32 num_tasks;
"""
#: DataType's members from 1 up. Each has a twin for references, 100 higher.
_DATA_TYPES = """
  FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32 BFLOAT16
  QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64 FLOAT8_E5M2 FLOAT8_E4M3FN
  FLOAT8_E4M3FNUZ FLOAT8_E4M3B11FNUZ FLOAT8_E5M2FNUZ INT4 UINT4 INT2 UINT2 FLOAT4_E2M1FN
"""
_DECLARATIONS += "DataType:\n  DT_INVALID=0;\n" + "".join(
    f"  DT_{name}={number}; DT_{name}_REF={number + 100};\n"
    for number, name in enumerate(_DATA_TYPES.split(), 1)
)
protos.declare(
    {
        name: [each.strip() for each in fields.split(";")[:-1]]
        for name, fields in re.findall(r"(\w+):\n((?: .*\n)+)", _DECLARATIONS)
    }
)

#: Text has no way to give a field by number, so those go in a comment, which TensorFlow skips.
_UNKNOWN = "# unknown fields:"


def new(name: str) -> Any:
    return protos.message_class(name)()


def parse(name: str, data: object) -> Any:
    """Parse bytes, or copy TensorFlow's own message. Raises ValueError or TypeError."""
    if getattr(getattr(data, "DESCRIPTOR", None), "name", None) == name:
        data = data.SerializeToString()  # type: ignore[attr-defined]
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"it is a {type(data).__name__}, not the bytes of a {name}")
    return protos.parse(name, bytes(data))


def parse_argument(name: str, data: object, noun: str, advice: str) -> Any:
    """Parse what a user gave as a `noun`, and turn a failure into our error, with `advice`."""
    try:
        return parse(name, data)
    except (TypeError, ValueError) as error:
        kind = InvalidTypeError if isinstance(error, TypeError) else InvalidArgumentError
        raise kind(f"This is no {noun}: {error}. Give {advice}.") from error


def parse_bytes(data: object) -> Any:
    """Parse a binary ConfigProto."""
    advice = "a SessionConfig or a ConfigProto's bytes"
    return parse_argument("ConfigProto", data, "configuration", advice)


def format_text(message: Any) -> str:
    """Return a ConfigProto as text, with any unknown fields in a final comment."""
    known = parse("ConfigProto", message)
    known.DiscardUnknownFields()
    text = protos.format_text(message)
    if known.ByteSize() == message.ByteSize():
        return text
    rest = parse("ConfigProto", message)
    _keep_unknown(rest)
    return f"{text}{_UNKNOWN} {rest.SerializeToString().hex()}\n"


def parse_text(text: str) -> Any:
    """Parse a ConfigProto in text. An error gives the line and column."""
    try:
        message = protos.parse_text("ConfigProto", text, repeats=False)
        for digits in re.findall(f"^{_UNKNOWN}(.*)", text, re.MULTILINE):
            _add_unknown(message, parse("ConfigProto", bytes.fromhex(digits)))
    except ValueError as error:
        raise InvalidArgumentError(
            f"This is not a ConfigProto in text: {str(error).rstrip('.')}. "
            "Write a field as in allow_soft_placement: true"
        ) from error
    return message


def _children(message: Any) -> Iterator[tuple[str, list[Any] | None]]:
    """Yield the name of each field that is set, with its messages if it holds any."""
    for field, value in message.ListFields():
        if (kind := field.message_type) is None:
            yield field.name, None
        elif kind.GetOptions().map_entry:
            has_messages = kind.fields_by_name["value"].message_type is not None
            yield field.name, [value[key] for key in sorted(value)] if has_messages else None
        else:
            yield field.name, [value] if hasattr(value, "ListFields") else list(value)


def _keep_unknown(message: Any) -> None:
    for name, children in _children(message):
        if children is None:
            message.ClearField(name)
        for child in children or ():
            _keep_unknown(child)


def _add_unknown(message: Any, rest: Any) -> None:
    present = dict(_children(message))
    for name, children in _children(rest):
        for child, more in zip(present.get(name) or (), children or (), strict=False):
            _add_unknown(child, more)
        rest.ClearField(name)
    message.MergeFromString(rest.SerializeToString())
