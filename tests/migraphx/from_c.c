/* Prints the sums of the rows of a matrix, and then what three bad calls return. */
#include <migraphx/migraphx.h>
#include <stdio.h>

#define MUST(call) \
  if ((call) != migraphx_status_success) return 1

int main(void) {
  size_t lengths[] = {2, 3};
  float values[] = {1, 2, 3, 4, 5, 6};
  migraphx_shape_t shape;
  migraphx_program_t program;
  migraphx_module_t module;
  migraphx_instruction_t x, sums;
  migraphx_instructions_t operands;
  migraphx_operation_t reduce;
  migraphx_target_t target;
  migraphx_compile_options_t options;
  migraphx_argument_t input;
  migraphx_program_parameters_t parameters;
  migraphx_arguments_t results;
  const_migraphx_argument_t result;
  char* data;

  MUST(migraphx_shape_create(&shape, migraphx_shape_float_type, lengths, 2));
  MUST(migraphx_program_create(&program));
  MUST(migraphx_program_get_main_module(&module, program));
  MUST(migraphx_module_add_parameter(&x, module, "x", shape));
  MUST(migraphx_instructions_create(&operands, (const_migraphx_instruction_t[]){x}, 1));
  MUST(migraphx_operation_create(&reduce, "reduce_sum", "{axes: [%d]}", 1));
  MUST(migraphx_module_add_instruction(&sums, module, reduce, operands));
  MUST(migraphx_target_create(&target, "cpu"));
  MUST(migraphx_compile_options_create(&options));
  MUST(migraphx_program_compile(program, target, options));
  MUST(migraphx_argument_create(&input, shape, values));
  MUST(migraphx_program_parameters_create(&parameters));
  MUST(migraphx_program_parameters_add(parameters, "x", input));
  MUST(migraphx_program_run(&results, program, parameters));
  MUST(migraphx_arguments_get(&result, results, 0));
  MUST(migraphx_argument_buffer(&data, result));
  printf("%g %g", ((float*)data)[0], ((float*)data)[1]);
  printf(" %d", migraphx_arguments_get(&result, results, 1));
  printf(" %d", migraphx_target_create(&target, "fpga"));
  printf(" %d\n", migraphx_program_compile(program, target, options));

  migraphx_arguments_destroy(results);
  migraphx_program_parameters_destroy(parameters);
  migraphx_argument_destroy(input);
  migraphx_compile_options_destroy(options);
  migraphx_target_destroy(target);
  migraphx_operation_destroy(reduce);
  migraphx_instructions_destroy(operands);
  migraphx_instruction_destroy(sums);
  migraphx_instruction_destroy(x);
  migraphx_program_destroy(program);
  migraphx_shape_destroy(shape);
  return 0;
}
