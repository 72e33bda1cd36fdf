#pragma once

#include <vector>

#include "ingot/program.h"
#include "runtime/plan_cache.h"

namespace ingot::runtime {

/// The model's inputs, with the types and sizes that the options fix. Throws an OptionError for a name or a
/// shape that the model does not have.
std::vector<ValueInfo> declared_inputs(const Model& model, const Options& options);
std::vector<ValueInfo> declared_outputs(const Model& model, const Options& options);

/// How the shape breaks the declaration, or nothing.
std::string shape_problem(const ValueInfo& declared, const Extents& shape);

/// Throws an InputError if the tensor breaks it.
void check_tensor(const ValueInfo& declared, const Tensor& tensor);
/// Adds the sizes that a shape which suits the declaration gives to its named axes.
void note_named_sizes(const ValueInfo& declared, const Extents& shape,
                      std::map<std::string, std::int64_t>& named);

/// A request's inputs in the model's order. Throws an InputError for any that breaks its declaration.
Values checked_arguments(const std::vector<ValueInfo>& declared, const Inputs& inputs);

/// The signature of a request with these shapes, in which inputs of fixed shape may be left out.
Signature signature_of_shapes(const std::vector<ValueInfo>& declared,
                              const std::map<std::string, Extents>& shapes);

/// Plausible requests to prepare a plan for, best first. None if an input's type, rank or presence is open.
std::vector<Signature> guessed_signatures(const std::vector<ValueInfo>& declared);

/// "float32[batch, 3, ?]"
std::string describe_type(const ValueInfo& info);
/// "'a', 'b'"
std::string quoted_names(const std::vector<ValueInfo>& infos);

}  // namespace ingot::runtime
