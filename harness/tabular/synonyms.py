"""What trainers and benchmark scripts call the columns of our tables."""

# A name is here only if it has one meaning. Letter case and punctuation do not count.
SYNONYMS = {
    "dtype": "precision data_type torch_dtype",
    "seq": "seq_len seq_length sequence_length max_seq_len",
    "heads": "num_heads n_heads num_attention_heads q_heads num_q_heads",
    "kv_heads": "num_kv_heads n_kv_heads num_key_value_heads num_query_groups heads_kv",
    "head_dim": "head_size d_head kv_channels",
    "hidden": "hidden_size hidden_dim d_model",
    "ffn": "ffn_hidden_size intermediate_size",
    "experts": "num_experts n_experts num_local_experts",
    "top_k": "num_experts_per_tok moe_router_topk",
    "nodes": "num_nodes n_nodes",
    "ep": "expert_parallel expert_parallel_size expert_parallel_degree expert_model_parallel_size",
    # Of ops.
    "batch": "batch_size bs bsz",
    "pass": "direction",
    "causal": "is_causal",
    "ranks": "n_ranks num_ranks world_size",
    # Of training runs.
    "layers": "num_layers n_layers num_hidden_layers",
    "vocab": "vocab_size",
    "devices_per_node": "gpus_per_node nproc_per_node",
    "global_batch": "gbs global_batch_size",
    "micro_batch": "mbs micro_batch_size per_device_train_batch_size "
    "train_micro_batch_size_per_gpu",
    "dp": "data_parallel data_parallel_size dp_size",
    "tp": "tensor_parallel tensor_parallel_size tensor_parallel_degree tensor_model_parallel_size "
    "tp_size",
    "pp": "pipeline_parallel pipeline_parallel_size pipeline_parallel_degree "
    "pipeline_model_parallel_size pp_size",
    "cp": "context_parallel context_parallel_size context_parallel_degree cp_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "sp": "sequence_parallel",
    "zero": "zero_stage",
    "step_s": "step_time_s",
}
# Names with several meanings, without their punctuation. They are never guessed at.
AMBIGUOUS = dict.fromkeys(("batch", "batchsize", "bs", "bsz"), ("global_batch", "micro_batch"))
