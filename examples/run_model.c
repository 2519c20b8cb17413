/* Runs a compiled model from C, on files that hold its tensors' raw bytes.
 *
 *     tune compile net.onnx -o model.so
 *     cc -I. run_model.c ./model.so -o run_model
 *     ./run_model INPUT_FILE... OUTPUT_FILE...
 *
 * An axis with a range gets its largest size.
 * The functions have the library's name in theirs. This file compiles as C++ too.
 */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static void stop(const char *subject, const char *problem) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    exit(1);
}

static size_t size_bytes(const tuner_spec *spec) {
    size_t size = (spec->dtype & 0xff) / 8;
    for (int32_t dim = 0; dim < spec->rank; dim++) size *= spec->max_shape[dim];
    return size;
}

/* Memory that is aligned to 64 bytes is used in place. Any other is copied. */
static tuner_tensor new_tensor(const tuner_spec *spec) {
    void *data = aligned_alloc(64, (size_bytes(spec) / 64 + 1) * 64);
    tuner_tensor tensor = {data, spec->dtype, spec->rank, spec->max_shape};
    if (!data) stop(spec->name, "out of memory");
    return tensor;
}

int main(int argc, char **argv) {
    tuner_context *context;
    if (tuner_model_create(NULL, &context)) stop("model.so", tuner_model_error());
    int32_t input_count = tuner_model_input_count(context);
    int32_t output_count = tuner_model_output_count(context);
    if (argc != 1 + input_count + output_count) stop(argv[0], "give a file for each tensor");
    char **input_paths = argv + 1, **output_paths = input_paths + input_count;
    tuner_tensor *inputs = (tuner_tensor *)calloc(input_count + output_count, sizeof *inputs);
    tuner_tensor *outputs = inputs + input_count;

    for (int32_t index = 0; index < input_count; index++) {
        const tuner_spec *spec = tuner_model_input(context, index);
        inputs[index] = new_tensor(spec);
        FILE *file = fopen(input_paths[index], "rb");
        if (!file || fread(inputs[index].data, 1, size_bytes(spec), file) != size_bytes(spec))
            stop(input_paths[index], "is missing or too short");
        fclose(file);
    }
    for (int32_t index = 0; index < output_count; index++)
        outputs[index] = new_tensor(tuner_model_output(context, index));

    if (tuner_model_run(context, inputs, input_count, outputs, output_count))
        stop("model.so", tuner_model_error());

    for (int32_t index = 0; index < output_count; index++) {
        size_t size = size_bytes(tuner_model_output(context, index));
        FILE *file = fopen(output_paths[index], "wb");
        if (!file || fwrite(outputs[index].data, 1, size, file) != size || fclose(file))
            stop(output_paths[index], "cannot be written");
    }
    for (int32_t index = 0; index < input_count + output_count; index++) free(inputs[index].data);
    free(inputs);
    tuner_model_destroy(context);
    return 0;
}
