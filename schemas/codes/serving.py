"""Every diagnostic about serving a model."""

from shardplan.schemas.diagnostic import Code

# Mappings
QUERY_HEADS = Code(
    "query-heads", "error", "The tensor-parallel size does not divide the query heads, or their output groups."
)
KV_HEADS = Code("kv-heads", "error", "The key/value heads can be neither divided nor replicated evenly.")
KV_HEADS_REPLICATED = Code("kv-heads-replicated", "note", "Several GPUs hold the same key/value head and its KV cache.")
LATENT_REPLICATED = Code("latent-cache-replicated", "note", "Every GPU holds the whole latent KV cache.")
DENSE_WIDTH = Code("dense-width", "error", "The dense MLP's width does not divide over the GPUs.")
EXPERT_WIDTH = Code("expert-width", "error", "A routed expert's width does not divide over the GPUs.")
SHARED_WIDTH = Code("shared-expert-width", "error", "The shared expert's width does not divide over the GPUs.")
QUANTIZATION_BLOCK = Code("quantization-block", "error", "A shard would split a quantisation block or group.")
EXPERT_COUNT = Code("expert-count", "error", "The experts cannot be spread over the GPUs.")
UNEVEN_EXPERTS = Code("uneven-experts", "note", "Some GPUs hold one expert more than others.")
NO_EXPERTS = Code("no-experts", "error", "TEP or DEP on a model without experts.")
VOCABULARY = Code("vocabulary", "error", "The padded vocabulary does not divide over the GPUs.")
STATE_HEADS = Code(
    "state-space-groups", "error", "The tensor-parallel size does not divide a recurrent layer's heads or groups."
)
TOWER_HEADS = Code(
    "vision-tower", "error", "The tensor-parallel size does not divide the vision tower's heads or width."
)
PIPELINE_STAGES = Code("too-many-stages", "error", "There are more pipeline stages than layers.")
UNSUPPORTED_MAPPING = Code("unsupported-mapping", "error", "The engine has no such layout for this model or adapter.")
NO_DP_ATTENTION = Code("no-dp-attention", "warning", "The engine's class for the model has no data-parallel attention.")
NEEDS_RECENT_ENGINE = Code("needs-recent-engine", "warning", "Older releases of the engine refuse this mapping.")
ENGINE_VERSION = Code("engine-version", "note", "The engine's release was assumed, or is newer than the rules.")
SIZE_UNKNOWN = Code("size-unknown", "warning", "The config lacks a size, so the rules that need it were not checked.")
NO_MAPPING = Code("no-mapping", "error", "No valid mapping serves the model on this cluster.")
CLUSTER_TOO_SMALL = Code("cluster-too-small", "error", "The mapping needs more GPUs than the cluster has.")

# Capacity
WEIGHTS_DO_NOT_FIT = Code(
    "weights-do-not-fit", "error", "Out of memory: the weights leave no room for a KV cache on a GPU."
)
MEMORY_UNKNOWN = Code("memory-unknown", "error", "A device was given, and the memory cannot be estimated.")
CACHE_DOES_NOT_FIT = Code("cache-does-not-fit", "error", "The KV cache cannot hold the context and concurrency.")
LONGEST_REQUEST = Code(
    "longest-request", "warning", "The KV cache cannot hold one request of the length that the engine takes."
)
CONTEXT_TOO_LONG = Code("context-past-model", "warning", "The context is past the length that the config states.")

# Adapters
ADAPTER_NOT_SERVED = Code("adapter-not-served", "error", "The engine would refuse the adapter, or apply it wrongly.")
ADAPTER_MAY_NOT_SERVE = Code(
    "adapter-may-not-serve", "warning", "The engine refuses what the run may add to the adapter."
)
ADAPTER_PARTLY_APPLIED = Code(
    "adapter-partly-applied", "warning", "The engine loads the adapter and skips some layers."
)
ADAPTER_FLAGS = Code(
    "adapter-flags", "warning", "The engine's own arguments are too narrow for the adapter, or may be."
)
WORKER_CLASSIFIES = Code("worker-classifies", "warning", "For a scoring head, the worker stops generating text.")
LOAD_ADAPTER = Code("load-adapter", "note", "What is left to do before requests can name the adapter.")

# Deployments
NOT_A_DEPLOYMENT = Code("not-a-deployment", "error", "The file does not hold exactly one DynamoGraphDeployment.")
NO_WORKER = Code("no-worker", "error", "The worker for the phase, or its engine, cannot be told from the document.")
CANNOT_EDIT = Code("cannot-edit", "error", "The worker is written in a way that cannot be edited safely.")
OTHER_MODEL = Code("other-model", "warning", "The worker names another model than the one that was verified.")
UNREAD_SETTINGS = Code(
    "unread-settings", "warning", "The worker takes settings from a file, variable or value that was not read."
)
FLAGS_REMOVED = Code("flags-removed", "note", "Flags of the previous mapping were removed.")
LIMITS_CHANGED = Code("limits-changed", "note", "A batch or token limit was replaced or removed.")
NODE_SIZE = Code("node-size", "warning", "The pod now asks for more GPUs than any pod of the base has.")
NODES_UPDATED = Code("nodes-updated", "note", "A value that counts the nodes was updated.")
DEPENDS_ON_GPUS = Code(
    "depends-on-gpus", "warning", "A setting that may depend on the GPU or node count was left alone."
)
SEVERAL_NODES = Code("several-nodes", "note", "The mapping spans nodes.")
