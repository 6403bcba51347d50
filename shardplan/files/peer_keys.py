"""Keys of other trainers, and what each is in a spec: transformers, TRL, peft, axolotl, LLaMA-Factory, torchtitan."""

from typing import NamedTuple


class PeerKeys(NamedTuple):
    names: str
    """Separated by spaces."""
    target: str | None
    """The spec's key. None: the spec needs none."""
    difference: str = ""


PEER_KEYS = (
    PeerKeys("base_model model_name model_name_or_path hf_assets_path", "model.source"),
    PeerKeys("model_revision revision_of_model", "model.revision"),
    PeerKeys("output_dir dump_folder", "output"),
    PeerKeys("bf16 fp16 torch_dtype mixed_precision mixed_precision_param", "precision", "bf16, fp32 or fp8"),
    PeerKeys("num_nodes nnodes num_machines", "cluster.nodes"),
    PeerKeys("nproc_per_node num_gpus num_processes", "cluster.devices_per_node", "it counts the devices of one node"),
    PeerKeys("deepspeed fsdp fsdp_config parallelism", "parallel", "leave it out, and the compiler chooses"),
    PeerKeys("dp_shard_size data_parallel_shard_degree", "parallel.shard"),
    PeerKeys("dp_replicate_size data_parallel_replicate_degree", "parallel.replicate"),
    PeerKeys("tensor_parallel_size tensor_parallel_degree tensor_model_parallel_size", "parallel.tensor"),
    PeerKeys("expert_parallel_size expert_parallel_degree expert_model_parallel_size", "parallel.expert"),
    PeerKeys("context_parallel_size context_parallel_degree sequence_parallel_degree", "parallel.context"),
    PeerKeys("pipeline_parallel_size pipeline_parallel_degree pipeline_model_parallel_size", "parallel.pipeline"),
    PeerKeys("enable_cpu_offload fsdp_offload_params", "sharding.cpu_offload"),
    PeerKeys("finetuning_type use_peft peft_type", "adapter.scheme", "without an adapter, all weights are trained"),
    PeerKeys("load_in_4bit quantization_bit", "adapter.scheme", "qlora stores the base in 4 bits"),
    PeerKeys("load_in_8bit", "adapter.bits", "8, with scheme: qlora"),
    PeerKeys("quantize_moe_experts", "adapter.quantize_experts", "it is the default of scheme: qlora"),
    PeerKeys("r lora_r lora_rank", "adapter.rank"),
    PeerKeys("lora_alpha", "adapter.alpha", "its default is the rank"),
    PeerKeys("lora_dropout", "adapter.dropout"),
    PeerKeys("target_modules lora_target lora_target_modules lora_target_linear", "adapter.targets", "a list"),
    PeerKeys("modules_to_save lora_modules_to_save", "adapter.targets", "of a second adapter, with scheme: selective"),
    PeerKeys("use_dora peft_use_dora", "adapter.dora"),
    PeerKeys("use_rslora peft_use_rslora", "adapter.rslora"),
    PeerKeys("lora_model_dir adapter_name_or_path", "adapter.init_from"),
    PeerKeys("template", "tokenizer.chat_template", "chatml, alpaca, a .jinja file or a model to borrow from"),
    PeerKeys("special_tokens", "tokenizer.eos_token", "new tokens go in tokenizer.add_tokens"),
    PeerKeys("dataset dataset_name dataset_path", "data.path", "a file, a folder or hf://datasets/OWNER/NAME"),
    PeerKeys("datasets", "data.sources"),
    PeerKeys("dataset_text_field", "data.columns.text"),
    PeerKeys("max_samples", "data.limit"),
    PeerKeys("dataset_exact_deduplication", "data.deduplicate"),
    PeerKeys("sequence_len cutoff_len seq_len max_seq_length", "data.max_length"),
    PeerKeys("val_set_size val_size", "data.eval.fraction", "a share of the rows. A count is data.eval.rows"),
    PeerKeys("eval_dataset test_datasets", "data.eval.path"),
    PeerKeys("rl stage pref_loss", "objective.name", "sft, dpo, orpo, simpo, kto or reward"),
    PeerKeys("rl_beta dpo_beta pref_beta orpo_alpha", "objective.beta"),
    PeerKeys("loss_type dpo_loss_type", "objective.loss", "sigmoid or ipo, with name: dpo"),
    PeerKeys("rpo_alpha pref_ftx", "objective.sft_weight"),
    PeerKeys("simpo_gamma", "objective.gamma"),
    PeerKeys("center_rewards_coefficient", "objective.center_weight"),
    PeerKeys("ref_model precompute_ref_log_probs", None, "the reference is the model that training starts from"),
    PeerKeys("training", "train"),
    PeerKeys("global_batch_size", "train.batch_size"),
    PeerKeys(
        "micro_batch_size per_device_train_batch_size local_batch_size",
        "train.micro_batch_tokens",
        "it counts tokens, not examples, and is chosen for you. "
        "train.batch_size is the whole step: this size x accumulation steps x data-parallel ranks",
    ),
    PeerKeys(
        "gradient_accumulation_steps",
        "train.batch_size",
        "it is the whole step: micro-batch size x accumulation steps x data-parallel ranks. "
        "The compiler works out the accumulation",
    ),
    PeerKeys("num_epochs num_train_epochs", "train.epochs"),
    PeerKeys("max_steps", "train.steps"),
    PeerKeys("optim", "train.optimizer.name", "adamw, adamw_8bit, muon or sgd"),
    PeerKeys("loraplus_lr_ratio", "train.optimizer.groups", "as in [{targets: [lora_B], lr_ratio: 16}]"),
    PeerKeys("lr_groups embedding_lr embedding_lr_scale", "train.optimizer.groups", "each has targets and a rate"),
    PeerKeys("pure_bf16", "train.optimizer.master_weights", "false keeps the trained weights in bf16"),
    PeerKeys("learning_rate", "train.optimizer.lr"),
    PeerKeys("adam_beta1 adam_beta2 beta1 beta2", "train.optimizer.betas", "a list of both"),
    PeerKeys("adam_epsilon", "train.optimizer.eps"),
    PeerKeys("lr_scheduler lr_scheduler_type", "train.schedule.name"),
    PeerKeys("max_grad_norm", "train.clip.max_norm"),
    PeerKeys("gradient_checkpointing activation_checkpoint", "train.activation_checkpointing", "auto by default"),
    PeerKeys("torch_compile", "train.compile"),
    PeerKeys("router_aux_loss_coef", "train.router_loss.coefficient"),
    PeerKeys("save_steps save_strategy", "train.checkpoint_every", "a number of steps, or epoch"),
    PeerKeys("saves_per_epoch", "train.checkpoint_every", "as in {per_epoch: 4}"),
    PeerKeys("eval_steps eval_strategy", "train.eval_every", "a number of steps, or epoch"),
    PeerKeys("evals_per_epoch", "train.eval_every", "as in {per_epoch: 4}"),
    PeerKeys("save_total_limit keep_latest_k", "train.keep_checkpoints"),
    PeerKeys("load_best_model_at_end", "train.keep_best", "it keeps the checkpoint with the lowest evaluation loss"),
    PeerKeys("early_stopping_patience early_stopping_steps", "train.patience", "it counts evaluations"),
    PeerKeys("report_to", "train.tensorboard", "train.wandb and train.mlflow are the others, each true or false"),
    PeerKeys("enable_tensorboard use_tensorboard", "train.tensorboard"),
    PeerKeys("enable_wandb use_wandb wandb_project wandb_name", "train.wandb", "WANDB_* variables say where"),
    PeerKeys("ddp_timeout", "train.timeout_seconds", "the longest wait for the next micro-batch"),
    PeerKeys("packing sample_packing", None, "examples are packed wherever that leaves their results unchanged"),
    PeerKeys("attn_implementation flash_attention flash_attn", None, "the compiler chooses the attention kernel"),
    PeerKeys("eval_batch_size per_device_eval_batch_size", None, "evaluation uses the micro-batches of training"),
    PeerKeys("logging_steps log_freq", None, "the metrics have every step"),
    PeerKeys("resume_from_checkpoint", None, "a run resumes from the checkpoints in its output folder"),
)


def hint_for_peer_key(key: str) -> str | None:
    """None if the key is not one of those above."""
    found = next((each for each in PEER_KEYS if key in each.names.split()), None)
    if found is None:
        return None
    if found.target is None:
        return f"remove it: {found.difference}"
    return f"here that is {found.target}" + (f": {found.difference}" if found.difference else "")
