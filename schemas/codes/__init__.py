"""Every diagnostic about a training job. docs/diagnostics.md is generated from these."""

from shardplan.schemas.diagnostic import Code

# Files
FILE_UNREADABLE = Code("file-unreadable", "error", "A file is missing, too large or not UTF-8 text.")
FILE_UNWRITABLE = Code("file-unwritable", "error", "A result cannot be written where it was asked for.")
SYNTAX = Code("syntax", "error", "A file is not valid YAML or JSON, or repeats a key.")
UNKNOWN_KEY = Code("unknown-key", "error", "A key that shardplan does not know.")
MISSING_KEY = Code("missing-key", "error", "A required key is absent.")
INVALID_VALUE = Code("invalid-value", "error", "A value has the wrong type or is out of range.")
FORMAT_VERSION = Code("format-version", "error", "A plan, lock file or checkpoint comes from a newer shardplan.")

# Other trainers' recipes
RECIPE_UNSUPPORTED = Code("recipe-unsupported", "error", "A recipe asks for maths that shardplan does not have.")
RECIPE_DIFFERS = Code("recipe-differs", "warning", "A recipe's setting is kept only in part, so results may differ.")
REPEATED_KEY = Code("repeated-key", "warning", "A recipe has a key twice, and the last one counts.")
RECIPE_LEFT_OUT = Code("recipe-left-out", "note", "A recipe's keys change only speed, memory or logging, or nothing.")

# Models
MODEL_NOT_FOUND = Code("model-not-found", "error", "The model source is unknown, gated or unreachable.")
MODEL_UNBUILDABLE = Code("model-unbuildable", "error", "transformers cannot build a language model from the config.")
REMOTE_CODE = Code("remote-code", "error", "The model needs code from its repository, and the spec does not allow it.")
MODEL_NOT_CAUSAL = Code("model-not-causal", "error", "The model sees later tokens, so it cannot learn to predict them.")
MODEL_NOT_PROBED = Code("model-not-probed", "warning", "A shrunken copy did not run, so the plan takes the slow path.")
NO_WEIGHTS = Code("no-weights", "warning", "The source has a config, but not all of the safetensors weights.")
WEIGHTS_NOT_FOUND = Code("weights-not-found", "warning", "The weights are not on this machine, so were not checked.")
WEIGHTS_REWRITTEN = Code("weights-rewritten", "warning", "The weight files were written again since the run began.")
QUANTIZED_CHECKPOINT = Code("quantized-checkpoint", "error", "The weights are in a format that cannot be trained.")
DEQUANTIZED = Code("dequantized", "note", "Quantised weights are expanded to full width as they load.")
TOWER_FROZEN = Code("tower-frozen", "note", "Parts of the model that text does not reach stay frozen.")
LAYERDROP_OFF = Code("layerdrop-off", "warning", "The config skips layers at random, which a run does not do.")
NOT_PACKED = Code("not-packed", "note", "Packing would change this model's results, so it is off.")

# Cluster and mesh
UNKNOWN_DEVICE = Code("unknown-device", "error", "The device is not in the table and has no `memory_gib`.")
CAPABILITY_ASSUMED = Code("capability-assumed", "note", "The GPU is not in the table and has no `compute_capability`.")
PRECISION_UNSUPPORTED = Code("precision-unsupported", "error", "The device cannot compute in the spec's precision.")
FP8_LIMITED = Code("fp8-limited", "note", "fp8 is emulated, or leaves the experts in bf16.")
FP8_NOT_COMPILED = Code("fp8-not-compiled", "warning", "Without compiled blocks, fp8 is slower than bf16.")
TOO_MANY_DEVICES = Code("too-many-devices", "error", "The cluster is past the device limit.")
MESH_SIZE = Code("mesh-size", "error", "The product of all degrees but `expert` is not the number of devices.")
EXPERT_MESH = Code("expert-mesh", "error", "The expert degree does not divide shard x context x tensor.")
CROSSES_NODES = Code("crosses-nodes", "warning", "Tensor, expert or context traffic leaves the node.")
DOES_NOT_FIT = Code(
    "does-not-fit", "error", "The job would run out of memory: its peak and headroom exceed the device's memory."
)
MAY_NOT_FIT = Code(
    "may-not-fit",
    "warning",
    "The job may run out of memory: activations could not be traced, and a guess does not fit.",
)
HOST_MAY_NOT_FIT = Code("host-may-not-fit", "warning", "A node needs much host memory, and may not have it.")
HOST_DOES_NOT_FIT = Code(
    "host-does-not-fit",
    "error",
    "A node would run out of memory: loading, offloading or the export exceeds its host memory.",
)

# Sharding rules
UNKNOWN_STRATEGY = Code("unknown-strategy", "error", "A rule names a strategy or style that does not exist.")
RULE_UNMATCHED = Code("rule-unmatched", "error", "A rule matches nothing in the model.")
RULE_ON_CONTAINER = Code("rule-on-container", "error", "A rule names a module that the model never calls.")
UNEVEN_SHARD = Code("uneven-shard", "error", "FSDP cannot shard a parameter along the dim that was asked for.")

# Tensor and expert parallelism
NO_TENSOR_PLAN = Code("no-tensor-plan", "error", "Nothing says how to split this model's layers.")
STYLE_MISMATCH = Code("style-mismatch", "error", "A style does not suit its module, or the styles do not pair up.")
TENSOR_SPLITS_HEAD = Code("tensor-splits-head", "error", "The tensor degree would split an attention head.")
TENSOR_SPLITS_WIDTH = Code("tensor-splits-width", "error", "The tensor degree does not divide a layer's width.")
LEFT_REPLICATED = Code("left-replicated", "warning", "Tensor parallelism leaves large weights replicated.")
EXPERT_ON_DENSE = Code("expert-on-dense", "error", "Expert parallelism on a model with no experts it can dispatch to.")
EXPERTS_NOT_DIVISIBLE = Code("experts-not-divisible", "error", "The expert degree does not divide the experts.")

# Context and pipeline parallelism
CONTEXT_UNSUPPORTED = Code("context-unsupported", "error", "The model mixes positions outside its attention function.")
UNEVEN_HEADS = Code(
    "uneven-heads", "note", "The context degree does not divide the heads, so some ranks do spare work."
)
PIPELINE_UNSUPPORTED = Code("pipeline-unsupported", "error", "The model's blocks cannot run apart from each other.")
PIPELINE_STAGES = Code("pipeline-stages", "error", "The blocks cannot be split into the stages that the spec asks for.")
IDLE_PIPELINE = Code("idle-pipeline", "warning", "A step has fewer micro-batches than the pipeline has ranks.")

# Adapters and training
TARGET_UNMATCHED = Code("target-unmatched", "error", "An adapter target matches no layer that it can adapt.")
CANNOT_HONOUR = Code("cannot-honour", "warning", "A setting cannot apply to this job, so the plan goes without it.")
SMALL_MICRO_BATCH = Code("small-micro-batch", "note", "An example may be longer than `micro_batch_tokens`.")
ADAPTER_CONFLICT = Code("adapter-conflict", "error", "Adapter entries or options cannot be combined.")
ADAPTER_LAYOUT = Code(
    "adapter-layout", "error", "The adapter cannot work under tensor, context or pipeline parallelism."
)
ADAPTER_OPTION = Code("adapter-option", "error", "A peft or NeMo config asks for something that shardplan cannot do.")
OPTION_WITHOUT_EFFECT = Code("option-without-effect", "note", "An option is accepted, and changes nothing in this job.")
TIE_KEPT = Code("tie-kept", "note", "A tied weight is trained as one, where peft would train separate copies.")
FUSED_RANK = Code("fused-rank", "note", "LoRA on a fused layer is exported at a multiple of the spec's rank.")
BAD_ADAPTER = Code("bad-adapter", "error", "A saved adapter is missing, or its weights do not suit this one.")
MOSTLY_UNQUANTIZED = Code("mostly-unquantized", "warning", "QLoRA leaves most of the weights at full width.")
MISSING_EXTRA = Code("missing-extra", "error", "The job needs an optional library that is not installed.")
EXTRA_NOT_FOUND = Code("extra-not-found", "warning", "This machine lacks an optional library that the job needs.")
EXPERTS_NOT_ADAPTED = Code("experts-not-adapted", "note", "The adapter leaves the routed experts as they are.")
TOO_LONG = Code("too-long", "error", "`max_length` is past the positions that the model has.")
BEYOND_CONTEXT = Code("beyond-context", "warning", "`max_length` is past the length that the model was made for.")
LONG_WARMUP = Code("long-warmup", "warning", "The warm-up is longer than the run.")
LONG_DECAY = Code("long-decay", "warning", "The warm-up and the decay together are longer than the run.")
NO_ROUTER_LOSS = Code("no-router-loss", "error", "The model has no load-balancing loss that can be taken over ranks.")

# Plans and runs
PLAN_EDITED = Code("plan-edited", "error", "The plan's content no longer matches its fingerprint.")
PLAN_INVALID = Code("plan-invalid", "error", "The plan breaks one of its invariants.")
PLAN_MISMATCH = Code("plan-mismatch", "error", "The live model differs from the plan.")
PLAN_STALE = Code("plan-stale", "error", "`compile --check` found a plan that is not what its spec compiles to.")
NEWER_KERNELS = Code("newer-kernels", "note", "The plan is from another release, and this one chooses other kernels.")
DEEP_FAILED = Code("deep-failed", "error", "A step on fake tensors, at the plan's full size, raised an error.")
DEEP_UNSUPPORTED = Code("deep-unsupported", "warning", "`check --deep` cannot run this model on fake tensors.")
DEEP_PEAK = Code("deep-peak", "note", "The peak that `check --deep` traced, beside the estimate.")
PLANS_DIFFER = Code("plans-differ", "error", "The ranks of one job were given different plans.")
NOT_RUNNABLE = Code("not-runnable", "error", "The plan lacks the data, output or weights that a run needs.")
WORLD_SIZE = Code("world-size", "error", "The job was started on other processes or devices than the plan's.")
WRONG_DEVICE = Code("wrong-device", "error", "A real GPU lacks the memory or the precision that the plan needs.")
COLLECTIVE_FAILED = Code("collective-failed", "error", "A test collective between the devices failed, or was wrong.")
KERNEL_FAILED = Code("kernel-failed", "error", "A kernel fails on the real device, and no fallback fits or works.")
BAD_WEIGHTS = Code("bad-weights", "error", "The weight files do not contain what the model needs.")
BAD_DATA = Code("bad-data", "error", "The data file is missing, or a row cannot be used.")
DATA_NOT_FOUND = Code("data-not-found", "warning", "The data is not on this machine, so it was not checked.")
ROW_TOO_LONG = Code("row-too-long", "error", "An example is past the default `max_length`, and would lose tokens.")
NO_TOKENIZER = Code("no-tokenizer", "error", "The rows need a tokenizer, chat template or end token that is missing.")
TOKENIZER_NOT_FOUND = Code(
    "tokenizer-not-found", "warning", "The tokenizer is not on this machine, so the rows were not encoded."
)
UNTRAINED_TOKEN = Code(
    "untrained-token", "error", "A labelled token was never trained, and the adapter leaves its row frozen."
)
NO_OUTPUT = Code("no-output", "warning", "The spec has data and no `output`, so it cannot be run as it is.")
OUTPUT_NOT_FOUND = Code("output-not-found", "warning", "The output folder cannot be made on this machine.")
OUTPUT_IN_USE = Code("output-in-use", "error", "The output folder holds another job's results.")
CANNOT_EXTEND = Code("cannot-extend", "warning", "A finished run has no checkpoint left to go on from.")
OUTPUT_NOT_SHARED = Code("output-not-shared", "error", "Not every node sees the same output folder.")
BAD_CHECKPOINT = Code("bad-checkpoint", "error", "A checkpoint cannot be read, or does not match the model.")
DIVERGED = Code("diverged", "error", "The gradients or the loss blew up, and did not recover.")
LEARNT_NOTHING = Code("learnt-nothing", "error", "No step changes a weight: its rate or its gradient is 0.")
HUNG = Code("hung", "error", "A rank stopped answering, or the job stopped making progress.")
TRACKER_FAILED = Code("tracker-failed", "error", "Weights & Biases or MLflow cannot start.")
RANK_FAILED = Code("rank-failed", "error", "A process of the job was killed or crashed.")
CANNOT_VERIFY = Code("cannot-verify", "error", "The model cannot be shrunk to a size that `verify` can run.")
