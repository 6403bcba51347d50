"""The keys of transformers' `TrainingArguments`, which LLaMA-Factory and TRL take as they are."""

from shardplan.files.importers.recipes.section import LOADING, LOGGING, SAVING, SPEED, KeyTable

TRAINER_KEYS = KeyTable(
    translated="""
        output_dir per_device_train_batch_size per_gpu_train_batch_size gradient_accumulation_steps num_train_epochs
        max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio optim weight_decay
        adam_beta1 adam_beta2 adam_epsilon max_grad_norm bf16 fp16 seed eval_strategy evaluation_strategy eval_steps
        save_strategy save_steps save_total_limit load_best_model_at_end train_sampling_strategy dataloader_drop_last
        fsdp fsdp_config deepspeed do_eval do_train""",
    left_out={
        SPEED: """
            tf32 gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing
            activation_checkpointing_kwargs torch_compile torch_compile_backend torch_compile_mode use_liger_kernel
            liger_kernel_config use_cache torch_empty_cache_steps auto_find_batch_size per_device_eval_batch_size
            eval_accumulation_steps bf16_full_eval fp16_full_eval half_precision_backend use_cpu no_cuda local_rank
            ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend
            ddp_timeout accelerator_config fsdp_transformer_layer_cls_to_wrap fsdp_min_num_params group_by_length
            length_column_name full_determinism""",
        LOADING: """
            dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
            dataloader_multiprocessing_context dataloader_in_order remove_unused_columns label_names data_seed""",
        LOGGING: """
            logging_strategy logging_steps logging_first_step logging_dir log_on_each_node logging_nan_inf_filter
            include_num_input_tokens_seen include_tokens_per_second log_level log_level_replica disable_tqdm
            report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id eval_delay
            eval_on_start prediction_loss_only eval_do_concat_batches eval_use_gather_object include_for_metrics
            batch_eval_metrics debug skip_memory_metrics do_predict predict_with_generate""",
        SAVING: """
            overwrite_output_dir save_only_model save_on_each_node save_safetensors enable_jit_checkpoint push_to_hub
            hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision ignore_data_skip
            restore_callback_states_from_checkpoint""",
    },
    refused={
        "NEFTune": "neftune_noise_alpha",
        "label smoothing of tokens": "label_smoothing_factor",
        "options for the optimizer beyond its rate, decay, betas and eps": "optim_args optim_target_modules",
        "reader for a Trainer's checkpoints": "resume_from_checkpoint",
        "reader for accelerate's mesh, which changes the global batch": "parallelism_config",
    },
    fixed={
        "average_tokens_across_devices": (True,),
        "metric_for_best_model": ("eval_loss", "loss"),
        "greater_is_better": (False,),
    },
)
