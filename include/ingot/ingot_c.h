#pragma once

#include <stddef.h>
#include <stdint.h>

#define INGOT_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/// A function that can fail returns NULL on success, and otherwise an error that the caller frees.
typedef struct ingot_error ingot_error;
/// A compiled model. Many threads may run it at once.
typedef struct ingot_program ingot_program;
/// Owns the results of one run.
typedef struct ingot_outputs ingot_outputs;
/// The tensors that one stream of requests hands on from each to the next. Requests that use one take turns.
typedef struct ingot_state ingot_state;
/// Inputs, buffers and a state that have been bound once, to be submitted many times.
typedef struct ingot_request ingot_request;
/// The end of one submit.
typedef struct ingot_event ingot_event;
/// A language model with its KV cache. The generations of all threads join one batch.
typedef struct ingot_llm ingot_llm;
/// One prompt that is being completed, for one thread at a time. Freeing it cancels what is left.
typedef struct ingot_generation ingot_generation;

typedef enum {
  INGOT_FILE_ERROR = 1,
  INGOT_MODEL_ERROR = 2,
  INGOT_UNSUPPORTED_ERROR = 3,
  INGOT_OPTION_ERROR = 4,
  INGOT_INPUT_ERROR = 5,
  INGOT_DEVICE_ERROR = 6,
  INGOT_OUT_OF_MEMORY_ERROR = 7,
  INGOT_INTERNAL_ERROR = 8
} ingot_error_kind;

/// The common element types. Each of ONNX's numeric types goes by its number there.
enum {
  INGOT_FLOAT32 = 1,
  INGOT_UINT8 = 2,
  INGOT_INT8 = 3,
  INGOT_INT32 = 6,
  INGOT_INT64 = 7,
  INGOT_BOOL = 9,
  INGOT_FLOAT16 = 10,
  INGOT_FLOAT64 = 11,
  INGOT_BFLOAT16 = 16
};

/// Such as {"precision", "fp16"} or {"shapes", "x=1x3x224x224,batch=8"}.
typedef struct {
  const char* name;
  const char* value;
} ingot_option;

/// Describes a row-major array, and owns nothing. Where a model leaves them open, the type is 0, and the rank
/// or a size is -1.
typedef struct {
  const char* name;
  int dtype;
  int rank;
  const int64_t* shape;
  void* data;
  /// Nonzero if `data` is in the memory of the program's GPU.
  int on_device;
} ingot_tensor;

typedef enum {
  INGOT_UNFINISHED = 0,
  INGOT_FINISHED_BY_STOP = 1,
  INGOT_FINISHED_BY_LENGTH = 2
} ingot_finish_reason;

/// New tokens, with the model's log-probability of each. They last until their generation is read again.
typedef struct {
  const int32_t* tokens;
  const float* logprobs;
  size_t count;
  ingot_finish_reason finish_reason;
} ingot_piece;

INGOT_API const char* ingot_version(void);

INGOT_API ingot_error_kind ingot_error_kind_of(const ingot_error* error);
/// Lasts as long as the error.
INGOT_API const char* ingot_error_text(const ingot_error* error);

INGOT_API ingot_error* ingot_compile(const char* onnx_file, const ingot_option* options, size_t option_count,
                                     ingot_program** program);
/// Reads a saved program. A NULL target keeps the one that it was saved with.
INGOT_API ingot_error* ingot_load(const char* file, const char* target, int device, ingot_program** program);
INGOT_API ingot_error* ingot_save(const ingot_program* program, const char* file);

/// Replaces the weights of these names by copies of the tensors. After an error, none has changed.
INGOT_API ingot_error* ingot_update_weights(const ingot_program* program, const ingot_tensor* weights,
                                            size_t count);

/// These arrays have no data, and last as long as the program.
INGOT_API const ingot_tensor* ingot_program_inputs(const ingot_program* program, size_t* count);
INGOT_API const ingot_tensor* ingot_program_outputs(const ingot_program* program, size_t* count);

/// Inputs are matched by name. A sequence is the tensors of its name, in order, and an empty optional is left
/// out; so it is with the outputs. Those are on the GPU if any input was.
INGOT_API ingot_error* ingot_run(const ingot_program* program, const ingot_tensor* inputs, size_t input_count,
                                 ingot_outputs** outputs);
/// Lasts as long as `outputs`.
INGOT_API const ingot_tensor* ingot_outputs_tensors(const ingot_outputs* outputs, size_t* count);

/// Writes the outputs that `buffers` name into them. If `stream` points to a driver's stream handle, it
/// returns once the work is queued there, unless an output must reach the host.
INGOT_API ingot_error* ingot_run_into(const ingot_program* program, const ingot_tensor* inputs,
                                      size_t input_count, const ingot_tensor* buffers, size_t buffer_count,
                                      const uintptr_t* stream);

/// The first values are matched by name, and copied. The others are the model's own, or else zeros.
INGOT_API ingot_error* ingot_new_state(const ingot_program* program, const ingot_tensor* first_values,
                                       size_t count, ingot_state** state);
/// Goes back to the first values.
INGOT_API ingot_error* ingot_state_reset(ingot_state* state);
/// The same for the program's own state, which serves wherever none is given.
INGOT_API ingot_error* ingot_program_reset(const ingot_program* program);
/// Copies on the host, once the queued requests have finished.
INGOT_API ingot_error* ingot_state_values(const ingot_state* state, ingot_outputs** values);
/// `ingot_run` and `ingot_run_into` in one. `state`, `stream` and `outputs` may each be NULL.
INGOT_API ingot_error* ingot_run_with_state(const ingot_program* program, ingot_state* state,
                                            const ingot_tensor* inputs, size_t input_count,
                                            const ingot_tensor* buffers, size_t buffer_count,
                                            const uintptr_t* stream, ingot_outputs** outputs);

/// Runs nothing. The data of the inputs and buffers must last as long as the request and its queued work, but
/// their descriptions need not. `state` may be NULL.
INGOT_API ingot_error* ingot_prepare(const ingot_program* program, ingot_state* state,
                                     const ingot_tensor* inputs, size_t input_count,
                                     const ingot_tensor* buffers, size_t buffer_count,
                                     ingot_request** request);
/// Queues a run on what the inputs hold now. `stream` is a driver's handle, or 0. `event` may be NULL.
INGOT_API ingot_error* ingot_submit(ingot_request* request, uintptr_t stream, ingot_event** event);
/// Does not wait. Each submit writes the same tensors, unless their shapes depend on data or on a state that
/// grows. Then these are the latest submit's.
INGOT_API ingot_error* ingot_request_outputs(const ingot_request* request, ingot_outputs** outputs);
/// Whether the work has finished, with or without a fault.
INGOT_API ingot_error* ingot_event_done(const ingot_event* event, int* is_done);
/// Waits for the work, and returns its fault.
INGOT_API ingot_error* ingot_event_wait(const ingot_event* event);

/// Reads a folder that has config.json and safetensors. The options are target, device, threads, precision,
/// kv_cache, max_context and memory_limit.
INGOT_API ingot_error* ingot_llm_open(const char* folder, const ingot_option* options, size_t option_count,
                                      ingot_llm** llm);
INGOT_API int64_t ingot_llm_vocabulary(const ingot_llm* llm);
INGOT_API int64_t ingot_llm_max_context(const ingot_llm* llm);
/// Reads a PEFT LoRA folder, for the setting {"adapter", name}.
INGOT_API ingot_error* ingot_llm_add_adapter(const ingot_llm* llm, const char* name, const char* folder);
INGOT_API ingot_error* ingot_llm_save(const ingot_llm* llm, const char* folder);
/// Queues a prompt, and returns at once. `sampling` names members of Sampling, in ingot/llm.h.
INGOT_API ingot_error* ingot_llm_start(const ingot_llm* llm, const int32_t* prompt, size_t length,
                                       const ingot_option* sampling, size_t sampling_count,
                                       ingot_generation** generation);
/// Waits for at least one token, unless the generation has finished.
INGOT_API ingot_error* ingot_generation_read(ingot_generation* generation, ingot_piece* piece);
/// With {"is_constrained", "true"}, each token waits for a mask: bit t % 32 of word t / 32 allows token t.
INGOT_API ingot_error* ingot_generation_allow(ingot_generation* generation, const uint32_t* mask,
                                              size_t words);

/// Each takes NULL too, and they may be called in any order.
INGOT_API void ingot_error_free(ingot_error* error);
INGOT_API void ingot_program_free(ingot_program* program);
INGOT_API void ingot_outputs_free(ingot_outputs* outputs);
INGOT_API void ingot_state_free(ingot_state* state);
INGOT_API void ingot_request_free(ingot_request* request);
INGOT_API void ingot_event_free(ingot_event* event);
INGOT_API void ingot_llm_free(ingot_llm* llm);
INGOT_API void ingot_generation_free(ingot_generation* generation);

#ifdef __cplusplus
}
#endif
