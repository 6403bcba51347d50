"""The architectures that have each trait. `scripts/test-engines --update` writes this file."""

from shardplan.schemas.serving.versions import Version

TRAITS: dict[str, dict[Version, dict[str, str]]] = {
    "vllm": {
        (0, 36, 0): {
            "adapts_tower": """
                Alpamayo2Super Blip2ForConditionalGeneration ClefFlashForJointSchema ClefOmniForJointSchema
                ColPaliForRetrieval ColQwen3 ColQwen3_5 Cosmos3ForConditionalGeneration
                DeepseekV4ForConditionalGeneration DotsOCRForCausalLM Exaone4_5_ForConditionalGeneration
                Gemma3ForConditionalGeneration Gemma4ForConditionalGeneration Gemma4ForSlotDecision
                Gemma4UnifiedForConditionalGeneration Glm4vForConditionalGeneration Glm4vMoeForConditionalGeneration
                Glm5NextForConditionalGeneration GlmOcrForConditionalGeneration H2OVLChatModel
                Idefics3ForConditionalGeneration InternS1ProForConditionalGeneration
                InternS2MobiusForConditionalGeneration InternS2PreviewForConditionalGeneration InternVLChatModel
                JinaVLForRanking Lfm2VlForConditionalGeneration Llama4ForConditionalGeneration
                LlavaForConditionalGeneration LlavaNextForConditionalGeneration LlavaNextVideoForConditionalGeneration
                Mistral3ForConditionalGeneration NVLM_D OmniEVIEBackbone OpenCUAForConditionalGeneration
                PaddleOCRVLForConditionalGeneration PaliGemmaForConditionalGeneration PixtralForConditionalGeneration
                QianfanOCRForConditionalGeneration Qwen2VLForConditionalGeneration Qwen2_5_VLForConditionalGeneration
                Qwen3ASRForConditionalGeneration Qwen3ASRRealtimeGeneration Qwen3OmniMoeThinkerForConditionalGeneration
                Qwen3VLForConditionalGeneration Qwen3VLMoeForConditionalGeneration Qwen3_5ForConditionalGeneration
                Qwen3_5ForSlotDecision Qwen3_5MoeForConditionalGeneration Qwen4ExpForConditionalGeneration
                Qwen4MoeForConditionalGeneration SmolVLMForConditionalGeneration
            """,
            "all_gpus_divide_experts_width": """
                GptOssForCausalLM
            """,
            "embedding_in_every_stage": """
                Blip2ForConditionalGeneration Cohere2ForCausalLM Cohere2MoeForCausalLM
                Cohere2VisionForConditionalGeneration CohereForCausalLM GPT2LMHeadModel Gemma2ForCausalLM
                Gemma4ForCausalLM Gemma4ForConditionalGeneration GraniteMoeForCausalLM GraniteMoeSWAForCausalLM
                GraniteMoeSharedForCausalLM MiniCPM3ForCausalLM MixtralForCausalLM MuseGlimmerForConditionalGeneration
                OPTForCausalLM OlmoHybridForCausalLM
            """,
            "fp32_router": """
                AXK1ForCausalLM BeamForCausalLM Ernie4_5_MoeForCausalLM Glm4MoeForCausalLM HYV4ForCausalLM
                HYV4VLForConditionalGeneration MiMoV2FlashForCausalLM MiniMaxM2ForCausalLM
                MiniMaxM3SparseForConditionalGeneration
            """,
            "fp32_state": """
                NemotronHForCausalLM
            """,
            "fuses_expert_adapters": """
                ClefOmniForJointSchema Gemma4ForCausalLM Gemma4ForConditionalGeneration Gemma4ForSlotDecision
                Gemma4UnifiedForConditionalGeneration GptOssForCausalLM InternS1ProForConditionalGeneration
                InternS2MobiusForConditionalGeneration InternS2PreviewForConditionalGeneration
                Qwen3OmniMoeThinkerForConditionalGeneration Qwen3VLMoeForConditionalGeneration
                Qwen3_5MoeForConditionalGeneration
            """,
            "fuses_projection_adapters": """
                GPTBigCodeForCausalLM GPTNeoXForCausalLM Phi3ForCausalLM
            """,
            "head_in_every_stage": """
                Blip2ForConditionalGeneration GPT2LMHeadModel Gemma4ForCausalLM Gemma4ForConditionalGeneration
                GraniteMoeForCausalLM GraniteMoeSWAForCausalLM GraniteMoeSharedForCausalLM MiniCPM3ForCausalLM
                MixtralForCausalLM MuseGlimmerForConditionalGeneration OPTForCausalLM OlmoHybridForCausalLM
            """,
            "no_kv_replication": """
                GptOssForCausalLM
            """,
            "no_lora": """
                Alpamayo2Edge BailingMoeV2_5ForCausalLM BailingMoeV3ForCausalLM BailingMoeV3VLForConditionalGeneration
                BeeForConditionalGeneration BloomForCausalLM Cohere2MoeForCausalLM Cohere2VisionForConditionalGeneration
                Cosmos3EdgeForConditionalGeneration DeepseekVLV2ForCausalLM DiffusionGemmaForBlockDiffusion
                DomynEdgeForCausalLM DoryForCausalLM ErgoForCausalLM FalconForCausalLM
                FireRedASR2ForConditionalGeneration FlintForCausalLM FunAudioChatForConditionalGeneration
                GPT2LMHeadModel Gemma3nForCausalLM Gemma3nForConditionalGeneration Glm5NextForCausalLM
                HCXVisionV2ForCausalLM HYV4FlashVLForConditionalGeneration HYV4VLForConditionalGeneration HfMoondream
                HrmTextForCausalLM IQuestLoopCoderForCausalLM KimiK31ForConditionalGeneration
                KimiK3ForConditionalGeneration KimiLinearForCausalLM KimiVLForConditionalGeneration
                Lfm3AudioForConditionalGeneration LlavaOnevision2ForConditionalGeneration
                LlavaOnevisionForConditionalGeneration Mamba2ForCausalLM MiMoV2FlashForCausalLM MiMoV2ForCausalLM
                MiMoV2OmniForCausalLM MingV3ASRForConditionalGeneration MiniMaxM3SparseForCausalLM
                MiniMaxM3SparseForConditionalGeneration MistralLarge4ForCausalLM Moondream3ForCausalLM
                MoonshotKimiaForCausalLM MossTranscribeDiarizeForConditionalGeneration
                Nemotron3_5TranscribeForConditionalGeneration Nemotron4ForConditionalGeneration
                NemotronLabsDiffusionForCausalLM NemotronParseForConditionalGeneration OpenVLAForActionPrediction
                OrionForCausalLM Ovis Ovis2_5 Ovis2_6ForCausalLM Ovis2_6_MoeForCausalLM Phi3VForCausalLM
                Phi4ForCausalLMV Qwen2AudioForConditionalGeneration RForConditionalGeneration
                RadioMBartPrefixForCausalLM RicursiveForCausalLM SkyworkR1VChatModel Step1ForCausalLM
                Step3TextForCausalLM Step3VLForConditionalGeneration Step3p5ForCausalLM Step3p7ForConditionalGeneration
                StepVLForConditionalGeneration Zamba2ForCausalLM ZayaForCausalLM
            """,
            "no_pipeline": """
                AliceAIForCausalLM DiffusionGemmaForBlockDiffusion DomynEdgeForCausalLM DoryForCausalLM ErgoForCausalLM
                FireRedASR2ForConditionalGeneration Gemma3nForCausalLM Gemma3nForConditionalGeneration
                HrmTextForCausalLM IQuestLoopCoderForCausalLM Idefics3ForConditionalGeneration
                Inkling2ForConditionalGeneration Inkling2LoopForConditionalGeneration Mamba2ForCausalLM
                MistralLarge4ForCausalLM NemotronH_Nano_Omni_Reasoning_V3 NemotronH_Nano_VL_V2
                NemotronH_Omni_Reasoning_V3 NemotronH_Super_Omni_Reasoning_V3 NemotronParseForConditionalGeneration
                PaddleOCRVLForConditionalGeneration Phi4MMForCausalLM RadioMBartPrefixForCausalLM
                SmolVLMForConditionalGeneration WhisperForConditionalGeneration Zamba2ForCausalLM ZayaForCausalLM
            """,
            "renames_experts": """
                DeepseekV4ForCausalLM MiniMaxM2ForCausalLM MixtralForCausalLM
            """,
            "replicates_dense_mlp": """
                DeepseekV32ForCausalLM GlmMoeDsaForCausalLM
            """,
            "shards_shared_expert": """
                AXK1ForCausalLM Ernie4_5_MoeForCausalLM ExaoneMoeForCausalLM Glm4MoeForCausalLM
                GraniteMoeHybridForCausalLM HYV4ForCausalLM HYV4VLForConditionalGeneration Kolibri1ForCausalLM
                LagunaForCausalLM MiniMaxM3SparseForConditionalGeneration Qwen2MoeForCausalLM
            """,
            "splits_mlp": """
                Glm4ForCausalLM
            """,
            "tower_fallback": """
                HYV4VLForConditionalGeneration KimiK25ForConditionalGeneration
            """,
            "whole_tower": """
                DiffusionGemmaForBlockDiffusion Gemma4ForConditionalGeneration InternVLForConditionalGeneration
            """,
            "wraps_transformers": """
                AXK1ForCausalLM ArceeForCausalLM AriaForConditionalGeneration CwmForCausalLM
                Emu3ForConditionalGeneration Ernie4_5ForCausalLM ExaoneForCausalLM FlexOlmoForCausalLM
                GPTBigCodeForCausalLM GPTJForCausalLM GPTNeoXForCausalLM GemmaForCausalLM GlmForCausalLM
                GraniteDoclingForConditionalGeneration HunYuanDenseV1ForCausalLM HunYuanMoEV1ForCausalLM
                HunYuanVLForConditionalGeneration IQuestCoderForCausalLM InternLM3ForCausalLM Jais2ForCausalLM
                Kolibri1ForCausalLM LlamaForCausalLM MellumForCausalLM ModernBertDecoderForCausalLM NanbeigeForCausalLM
                Olmo2ForCausalLM Olmo3ForCausalLM OlmoForCausalLM OlmoeForCausalLM OmniASRForConditionalGeneration
                Param2MoEForCausalLM Phi3ForCausalLM PhiForCausalLM Qwen2ForCausalLM Qwen2MoeForCausalLM
                SarvamMLAForCausalLM SarvamMoEForCausalLM SeedOssForCausalLM SmolLM3ForCausalLM StableLmForCausalLM
                Starcoder2ForCausalLM TransformersForCausalLM TransformersMoEForCausalLM
                TransformersMultiModalForCausalLM TransformersMultiModalForTranscription
                TransformersMultiModalMoEForCausalLM VaultGemmaForCausalLM VibeVoiceAsrForConditionalGeneration
                YoutuForCausalLM
            """,
        },
        (0, 31, 0): {
            "adapts_tower": """
                Blip2ForConditionalGeneration ColPaliForRetrieval ColQwen3 ColQwen3_5 Cosmos3ForConditionalGeneration
                DeepseekV4ForConditionalGeneration DotsOCRForCausalLM Exaone4_5_ForConditionalGeneration
                Gemma3ForConditionalGeneration Gemma4ForConditionalGeneration Gemma4UnifiedForConditionalGeneration
                Glm4vForConditionalGeneration Glm4vMoeForConditionalGeneration Glm5NextForConditionalGeneration
                GlmOcrForConditionalGeneration H2OVLChatModel Idefics3ForConditionalGeneration
                InternS1ProForConditionalGeneration InternS2MobiusForConditionalGeneration
                InternS2PreviewForConditionalGeneration InternVLChatModel JinaVLForRanking KeyeForConditionalGeneration
                KeyeVL1_5ForConditionalGeneration Lfm2VlForConditionalGeneration Llama4ForConditionalGeneration
                LlavaForConditionalGeneration LlavaNextForConditionalGeneration LlavaNextVideoForConditionalGeneration
                NVLM_D OpenCUAForConditionalGeneration PaliGemmaForConditionalGeneration PixtralForConditionalGeneration
                QianfanOCRForConditionalGeneration Qwen2VLForConditionalGeneration Qwen2_5_VLForConditionalGeneration
                Qwen3ASRForConditionalGeneration Qwen3ASRRealtimeGeneration Qwen3OmniMoeForConditionalGeneration
                Qwen3VLForConditionalGeneration Qwen3VLMoeForConditionalGeneration Qwen3_5ForConditionalGeneration
                Qwen3_5MoeForConditionalGeneration Qwen4ExpForConditionalGeneration SmolVLMForConditionalGeneration
            """,
            "all_gpus_divide_experts_width": """
                GptOssForCausalLM
            """,
            "embedding_in_every_stage": """
                Blip2ForConditionalGeneration Cohere2ForCausalLM Cohere2MoeForCausalLM
                Cohere2VisionForConditionalGeneration CohereForCausalLM FalconMambaForCausalLM GPT2LMHeadModel
                GPTJForCausalLM GPTNeoXForCausalLM Gemma2ForCausalLM Gemma3ForCausalLM Gemma3ForConditionalGeneration
                Gemma4ForCausalLM Gemma4ForConditionalGeneration GemmaForCausalLM GptOssForCausalLM
                GraniteMoeForCausalLM GraniteMoeHybridForCausalLM GraniteMoeSWAForCausalLM GraniteMoeSharedForCausalLM
                HYV3ForCausalLM JambaForCausalLM MambaForCausalLM MellumForCausalLM MiniCPM3ForCausalLM
                MiniCPMV4_6ForConditionalGeneration MixtralForCausalLM MuseGlimmerForConditionalGeneration
                NemotronHForCausalLM OPTForCausalLM OlmoHybridForCausalLM OlmoeForCausalLM
                PaliGemmaForConditionalGeneration PhiForCausalLM Qwen2MoeForCausalLM Qwen3MoeForCausalLM
                Qwen3NextForCausalLM Qwen3VLMoeForConditionalGeneration Qwen3_5ForCausalLM
                Qwen3_5ForConditionalGeneration Qwen3_5MoeForCausalLM Qwen3_5MoeForConditionalGeneration
                Qwen4ExpForCausalLM Qwen4ExpForConditionalGeneration StableLmForCausalLM
            """,
            "fp32_router": """
                Ernie4_5_MoeForCausalLM HYV3ForCausalLM HYV4ForCausalLM MiMoV2FlashForCausalLM MiniMaxM2ForCausalLM
                MiniMaxM3SparseForConditionalGeneration
            """,
            "fp32_state": """
                NemotronHForCausalLM
            """,
            "fuses_expert_adapters": """
                GptOssForCausalLM InternS1ProForConditionalGeneration InternS2MobiusForConditionalGeneration
                InternS2PreviewForConditionalGeneration Qwen3OmniMoeForConditionalGeneration
                Qwen3VLMoeForConditionalGeneration Qwen3_5MoeForConditionalGeneration
            """,
            "fuses_projection_adapters": """
                GPTBigCodeForCausalLM Phi3ForCausalLM
            """,
            "head_in_every_stage": """
                Blip2ForConditionalGeneration FalconMambaForCausalLM GPT2LMHeadModel GPTJForCausalLM GPTNeoXForCausalLM
                Gemma3ForCausalLM Gemma3ForConditionalGeneration Gemma4ForCausalLM Gemma4ForConditionalGeneration
                GemmaForCausalLM GptOssForCausalLM GraniteMoeForCausalLM GraniteMoeHybridForCausalLM
                GraniteMoeSWAForCausalLM GraniteMoeSharedForCausalLM HYV3ForCausalLM JambaForCausalLM MambaForCausalLM
                MellumForCausalLM MiniCPM3ForCausalLM MixtralForCausalLM MuseGlimmerForConditionalGeneration
                NemotronHForCausalLM OPTForCausalLM OlmoHybridForCausalLM OlmoeForCausalLM
                PaliGemmaForConditionalGeneration PhiForCausalLM Qwen2MoeForCausalLM Qwen3MoeForCausalLM
                Qwen3NextForCausalLM Qwen3VLMoeForConditionalGeneration Qwen4ExpForCausalLM
                Qwen4ExpForConditionalGeneration StableLmForCausalLM
            """,
            "no_kv_replication": """
                GptOssForCausalLM
            """,
            "no_lora": """
                AriaForConditionalGeneration BailingMoeV2_5ForCausalLM BailingMoeV3ForCausalLM
                BailingMoeV3VLForConditionalGeneration BeeForConditionalGeneration BloomForCausalLM
                Cohere2MoeForCausalLM Cohere2VisionForConditionalGeneration Cosmos3EdgeForConditionalGeneration
                DbrxForCausalLM DeepseekV41ForCausalLM DeepseekVLV2ForCausalLM DiffusionGemmaForBlockDiffusion
                FalconForCausalLM FalconMambaForCausalLM FireRedASR2ForConditionalGeneration
                FunAudioChatForConditionalGeneration GPT2LMHeadModel GPTJForCausalLM GPTNeoXForCausalLM
                Gemma3nForCausalLM Gemma3nForConditionalGeneration Glm5NextForCausalLM HCXVisionV2ForCausalLM
                HfMoondream HrmTextForCausalLM IQuestLoopCoderForCausalLM KimiK25ForConditionalGeneration
                KimiK3ForConditionalGeneration KimiLinearForCausalLM KimiVLForConditionalGeneration
                LlavaOnevision2ForConditionalGeneration LlavaOnevisionForConditionalGeneration Mamba2ForCausalLM
                MambaForCausalLM MiMoV2FlashForCausalLM MiMoV2ForCausalLM MiMoV2OmniForCausalLM
                MiniMaxM3SparseForCausalLM MiniMaxM3SparseForConditionalGeneration Moondream3ForCausalLM
                MoonshotKimiaForCausalLM MossTranscribeDiarizeForConditionalGeneration
                NemotronParseForConditionalGeneration OpenVLAForActionPrediction OrionForCausalLM Ovis Ovis2_5
                Ovis2_6ForCausalLM Ovis2_6_MoeForCausalLM PaddleOCRVLForConditionalGeneration Phi3VForCausalLM
                Phi4ForCausalLMV Qwen2AudioForConditionalGeneration RForConditionalGeneration SkyworkR1VChatModel
                StableLmForCausalLM Step1ForCausalLM Step3TextForCausalLM Step3VLForConditionalGeneration
                Step3p5ForCausalLM Step3p7ForConditionalGeneration StepVLForConditionalGeneration Zamba2ForCausalLM
            """,
            "no_pipeline": """
                AriaForConditionalGeneration DiffusionGemmaForBlockDiffusion FireRedASR2ForConditionalGeneration
                Gemma3nForCausalLM Gemma3nForConditionalGeneration HrmTextForCausalLM IQuestLoopCoderForCausalLM
                Idefics3ForConditionalGeneration Mamba2ForCausalLM NemotronH_Nano_Omni_Reasoning_V3 NemotronH_Nano_VL_V2
                NemotronH_Omni_Reasoning_V3 NemotronH_Super_Omni_Reasoning_V3 NemotronParseForConditionalGeneration
                PaddleOCRVLForConditionalGeneration Phi4MMForCausalLM SmolVLMForConditionalGeneration
                WhisperForConditionalGeneration Zamba2ForCausalLM
            """,
            "renames_experts": """
                MiniMaxM2ForCausalLM MixtralForCausalLM
            """,
            "replicates_dense_mlp": """
                DeepseekV32ForCausalLM GlmMoeDsaForCausalLM
            """,
            "shards_shared_expert": """
                AriaForConditionalGeneration Ernie4_5_MoeForCausalLM GraniteMoeHybridForCausalLM HYV3ForCausalLM
                HYV4ForCausalLM LagunaForCausalLM MiniMaxM3SparseForConditionalGeneration Qwen2MoeForCausalLM
            """,
            "splits_mlp": """
                Glm4ForCausalLM GlmForCausalLM
            """,
            "tower_fallback": """
                KimiK25ForConditionalGeneration QianfanOCRForConditionalGeneration
            """,
            "whole_tower": """
                Gemma4ForConditionalGeneration InternVLForConditionalGeneration
            """,
            "wraps_transformers": """
                Emu3ForConditionalGeneration FlexOlmoForCausalLM GPTBigCodeForCausalLM HunYuanDenseV1ForCausalLM
                HunYuanMoEV1ForCausalLM HunYuanVLForConditionalGeneration NanbeigeForCausalLM Olmo2ForCausalLM
                Olmo3ForCausalLM OlmoForCausalLM SmolLM3ForCausalLM Starcoder2ForCausalLM TransformersForCausalLM
                TransformersMoEForCausalLM TransformersMultiModalForCausalLM TransformersMultiModalMoEForCausalLM
                VaultGemmaForCausalLM VibeVoiceAsrForConditionalGeneration
            """,
        },
    },
    "sglang": {
        (1, 0, 1): {
            "no_dp_attention": """
                Cohere2MoeForCausalLM Ernie4_5_MoeForCausalLM Gemma4ForConditionalGeneration GraniteMoeForCausalLM
                GraniteMoeSWAForCausalLM GraniteMoeSharedForCausalLM MixtralForCausalLM OlmoeForCausalLM
            """,
            "no_pipeline": """
                AfmoeForCausalLM BaichuanForCausalLM Cohere2ForCausalLM Cohere2MoeForCausalLM
                Cohere2VisionForConditionalGeneration CohereForCausalLM Contriever DbrxForCausalLM DeepseekForCausalLM
                DeepseekOCRForCausalLM DeepseekVL2ForCausalLM DiffusionGemmaForBlockDiffusion Dots3NoteForCausalLM
                DotsOCRForCausalLM ErgoForCausalLM Ernie4_5_ForCausalLM Ernie4_5_MoeForCausalLM
                Ernie4_5_VLMoeForConditionalGeneration ExaoneForCausalLM FalconH1ForCausalLM GPT2LMHeadModel
                GPTBigCodeForCausalLM GPTJForCausalLM Gemma2ForCausalLM Gemma3ForCausalLM Gemma3ForConditionalGeneration
                Gemma3nForCausalLM Gemma3nForConditionalGeneration Gemma4UnifiedForConditionalGeneration
                GemmaForCausalLM GlmAsrForConditionalGeneration GlmImageForConditionalGeneration GraniteForCausalLM
                GraniteMoeForCausalLM GraniteMoeSWAForCausalLM GraniteMoeSharedForCausalLM GraniteSWAForCausalLM
                Grok1ForCausalLM Grok1ModelForCausalLM HYV3ForCausalLM HYV4FlashForConditionalGeneration HYV4ForCausalLM
                HrmTextForCausalLM HunYuanDenseV1ForCausalLM HunYuanMoEV1ForCausalLM IQuestLoopCoderForCausalLM
                IQuestQ1ForCausalLM Inkling2ForConditionalGeneration Inkling2LoopForConditionalGeneration
                InklingForConditionalGeneration InternLM2ForCausalLM InternS1ForConditionalGeneration InternVLChatModel
                JetNemotronForCausalLM JetVLMForConditionalGeneration KimiVLForConditionalGeneration Lfm2ForCausalLM
                Lfm2MoeForCausalLM Lfm2VlForConditionalGeneration Lfm3AudioForConditionalGeneration Lfm3ForCausalLM
                Lfm3OmniForConditionalGeneration Lfm3VlForConditionalGeneration LightOnOCRForConditionalGeneration
                Llama4ForConditionalGeneration LlavaLlamaForCausalLM LlavaMistralForCausalLM LlavaQwenForCausalLM
                LlavaVidForCausalLM LocateAnythingForConditionalGeneration LongcatFlashForCausalLM Mamba2ForCausalLM
                MiMoForCausalLM MindSporeForCausalLM MiniCPM3ForCausalLM MiniCPMForCausalLM MiniCPMO
                MiniCPMSALAForCausalLM MllamaForConditionalGeneration ModernBertForMaskedLM MultiModalityCausalLM
                MuseGlimmerForCausalLM MuseGlimmerForConditionalGeneration MuseSparkForConditionalGeneration
                NVILAForConditionalGeneration NVILALiteForConditionalGeneration Nemotron4ForConditionalGeneration
                NemotronH_Nano_Omni_Reasoning_V3 NemotronH_Nano_VL_V2 NemotronH_Omni_Reasoning_V3 Olmo2ForCausalLM
                OlmoForCausalLM OlmoeForCausalLM OrionForCausalLM POINTSV15ChatModel PaddleOCRVLForConditionalGeneration
                PersimmonForCausalLM Phi3SmallForCausalLM Phi4MMForCausalLM PhiForCausalLM PhiMoEForCausalLM
                QWenLMHeadModel QuantMixtralForCausalLM Qwen2AudioForConditionalGeneration
                Qwen2VLForConditionalGeneration Qwen3ASRForConditionalGeneration Qwen3NextForCausalLM
                Qwen3OmniMoeForConditionalGeneration RadioMBartPrefixForCausalLM Sarashina2VisionForCausalLM
                StableLmForCausalLM Starcoder2ForCausalLM Step3VLForConditionalGeneration
                Step3p7ForConditionalGeneration Step5ForCausalLM Step5ForConditionalGeneration
                StepVLForConditionalGeneration TorchNativeLlamaForCausalLM TorchNativePhi3ForCausalLM
                UnlimitedOCRForCausalLM UnlimitedOCRV2ForCausalLM VoxtralForConditionalGeneration
                WhisperForConditionalGeneration XverseForCausalLM XverseMoeForCausalLM YiVLForCausalLM
            """,
            "whole_tower": """
                KimiK3ForConditionalGeneration
            """,
        },
        (0, 5, 21): {
            "no_dp_attention": """
                Cohere2MoeForCausalLM Ernie4_5_MoeForCausalLM Gemma4ForConditionalGeneration GraniteMoeForCausalLM
                GraniteMoeSharedForCausalLM MixtralForCausalLM OlmoeForCausalLM
            """,
            "no_pipeline": """
                AfmoeForCausalLM BaichuanForCausalLM Cohere2ForCausalLM Cohere2MoeForCausalLM
                Cohere2VisionForConditionalGeneration CohereForCausalLM Contriever DbrxForCausalLM DeepseekForCausalLM
                DeepseekOCRForCausalLM DeepseekVL2ForCausalLM DiffusionGemmaForBlockDiffusion Dots3NoteForCausalLM
                DotsOCRForCausalLM Ernie4_5_ForCausalLM Ernie4_5_MoeForCausalLM Ernie4_5_VLMoeForConditionalGeneration
                ExaoneForCausalLM FalconH1ForCausalLM GPT2LMHeadModel GPTBigCodeForCausalLM GPTJForCausalLM
                Gemma2ForCausalLM Gemma3ForCausalLM Gemma3ForConditionalGeneration Gemma3nForCausalLM
                Gemma3nForConditionalGeneration Gemma4UnifiedForConditionalGeneration GemmaForCausalLM
                GlmAsrForConditionalGeneration GlmImageForConditionalGeneration GraniteForCausalLM GraniteMoeForCausalLM
                GraniteMoeSWAForCausalLM GraniteMoeSharedForCausalLM GraniteSWAForCausalLM Grok1ForCausalLM
                Grok1ModelForCausalLM HYV3ForCausalLM HYV4ForCausalLM HrmTextForCausalLM HunYuanDenseV1ForCausalLM
                HunYuanMoEV1ForCausalLM IQuestLoopCoderForCausalLM IQuestQ1ForCausalLM InternLM2ForCausalLM
                InternS1ForConditionalGeneration InternVLChatModel JetNemotronForCausalLM JetVLMForConditionalGeneration
                KimiVLForConditionalGeneration Lfm2ForCausalLM Lfm2MoeForCausalLM Lfm2VlForConditionalGeneration
                LightOnOCRForConditionalGeneration Llama4ForConditionalGeneration LlavaLlamaForCausalLM
                LlavaMistralForCausalLM LlavaQwenForCausalLM LlavaVidForCausalLM LocateAnythingForConditionalGeneration
                LongcatFlashForCausalLM Mamba2ForCausalLM MiMoForCausalLM MindSporeForCausalLM MiniCPM3ForCausalLM
                MiniCPMForCausalLM MiniCPMO MiniCPMSALAForCausalLM MllamaForConditionalGeneration MultiModalityCausalLM
                MuseGlimmerForCausalLM MuseGlimmerForConditionalGeneration NVILAForConditionalGeneration
                NVILALiteForConditionalGeneration NemotronH_Nano_Omni_Reasoning_V3 NemotronH_Nano_VL_V2
                NemotronH_Omni_Reasoning_V3 Olmo2ForCausalLM OlmoForCausalLM OlmoeForCausalLM OrionForCausalLM
                POINTSV15ChatModel PaddleOCRVLForConditionalGeneration PersimmonForCausalLM Phi3SmallForCausalLM
                Phi4MMForCausalLM PhiForCausalLM PhiMoEForCausalLM PixtralForConditionalGeneration QWenLMHeadModel
                QuantMixtralForCausalLM Qwen2AudioForConditionalGeneration Qwen2VLForConditionalGeneration
                Qwen3ASRForConditionalGeneration Qwen3NextForCausalLM Qwen3OmniMoeForConditionalGeneration
                Sarashina2VisionForCausalLM SolarForCausalLM StableLmForCausalLM Starcoder2ForCausalLM
                Step3VLForConditionalGeneration Step3p7ForConditionalGeneration StepVLForConditionalGeneration
                TorchNativeLlamaForCausalLM TorchNativePhi3ForCausalLM UnlimitedOCRForCausalLM
                VoxtralForConditionalGeneration WhisperForConditionalGeneration XverseForCausalLM XverseMoeForCausalLM
                YiVLForCausalLM
            """,
            "whole_tower": """
                KimiK3ForConditionalGeneration
            """,
        },
    },
}
