// The few calls of llama.cpp that a race needs, with none of its structs in their signatures.
#include "llama.h"

static void quiet(enum ggml_log_level level, const char *text, void *data) {}

// Every matrix gets the same type, so that the bits per weight are exactly that type's.
int quantize(const char *source, const char *destination, int bits) {
  llama_log_set(quiet, NULL);
  llama_model_quantize_params params = llama_model_quantize_default_params();
  params.ftype = bits == 4 ? LLAMA_FTYPE_MOSTLY_Q4_0 : LLAMA_FTYPE_MOSTLY_Q8_0;
  params.token_embedding_type = params.output_tensor_type = bits == 4 ? GGML_TYPE_Q4_0 : GGML_TYPE_Q8_0;
  params.pure = true;
  return llama_model_quantize(source, destination, &params);
}

struct llama_context *open_model(const char *path, int tokens, int threads, int flash_attention) {
  llama_backend_init();
  struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
  struct llama_context_params params = llama_context_default_params();
  params.n_ctx = tokens;
  params.n_threads = params.n_threads_batch = threads;
  params.flash_attn_type = flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  return model ? llama_init_from_model(model, params) : NULL;
}

void close_model(struct llama_context *context) {
  struct llama_model *model = (struct llama_model *)llama_get_model(context);
  llama_free(context);
  llama_model_free(model);
}

// Takes the tokens `step` at a time, from an empty cache. Gives the logits after the last.
float *run(struct llama_context *context, llama_token *tokens, int count, int step) {
  llama_memory_clear(llama_get_memory(context), false);
  for (int first = 0; first < count; first += step)
    if (llama_decode(context, llama_batch_get_one(tokens + first, step))) return NULL;
  return llama_get_logits_ith(context, -1);
}
