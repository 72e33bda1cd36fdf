#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "base/lru_cache.h"
#include "opt/range/ranges.h"
#include "runtime/routine.h"

namespace ingot::runtime {

/// An axis of a request that the model's inputs do not fix.
struct FreeAxis {
  int tensor = 0;
  int axis = 0;
  /// The declared one, if any.
  std::string_view name;
};

/// In the order of their symbols.
std::vector<FreeAxis> free_axes(const std::vector<ValueInfo>& inputs, const Values& arguments);

/// Runs a model on inputs of any shapes, lowering it whenever no plan so far has guards that they pass. Safe
/// from many threads.
class PlanCache {
 public:
  /// `inputs` are the model's, with any sizes and types that the options fix.
  PlanCache(Engine& engine, std::shared_ptr<const Model> model, std::vector<ValueInfo> inputs,
            Options options, opt::Ranges ranges = {});

  /// The arguments must suit the declared inputs. `destinations` go by the model's outputs. The results are
  /// as `run` of a Routine gives them.
  Values run(const Values& arguments, const Destinations& destinations, Queue& queue);

  /// The plan for such requests, or null if lowering them needs more data than `observed`.
  std::shared_ptr<const Plan> prepare(const Signature& signature,
                                      std::span<const std::int64_t> observed = {});

  Signature signature_of(const Values& arguments) const;
  /// With the ties, if they can change the plan.
  Signature tied(Signature signature, std::span<const Tie> ties) const;
  /// As `prepare`, but sizes that do not suit the model are an InputError.
  std::shared_ptr<const Plan> prepare_for(const Values& arguments, std::span<const Tie> ties);
  /// Whether a request with this signature has run lately.
  bool has_served(const Signature& signature) { return last_plan_for(signature) != nullptr; }
  /// Lowers without compiling. The graph's first symbols are the signature's sizes.
  Lowered lower_for(const Signature& signature) const;
  std::vector<std::shared_ptr<const Plan>> plans() const;

  /// Forgets every plan, and narrows later ones by these facts.
  void start_again(const opt::RangeFacts& facts);
  /// Replaces initializers by these, which must suit them, and each plan by one that reads those. If it
  /// throws, nothing has changed. In update_weights.cpp.
  void update_weights(const std::map<std::string, Tensor>& weights);
  /// With the latest weights.
  std::shared_ptr<const Model> model() const;
  /// How often the plans have been forgotten or replaced.
  std::int64_t generation() const { return engine_.generation; }
  /// An empty cache of the same model, whose plans are surveys.
  std::unique_ptr<PlanCache> survey(DType type);
  bool has_control_flow() const;

 private:
  using Plans = std::vector<std::shared_ptr<const Plan>>;

  /// `known` holds the signature's sizes and then what has been read.
  std::shared_ptr<const Plan> find(const Signature& signature, Bindings known, const Plans& excluded);
  std::shared_ptr<const Plan> find_or_build(const Signature& signature, Bindings known,
                                            const Plans& excluded);
  std::shared_ptr<const Plan> build(const Signature& signature, Bindings observed, bool may_be_partial);
  /// Null if the new weights make that request's plan depend on more data.
  std::shared_ptr<const Plan> replacement_for(const Plan& earlier, const Model& model);
  std::shared_ptr<const Plan> completed(compiler::Plan compiled, std::int64_t number);
  std::shared_ptr<const Plan> last_plan_for(const Signature& signature);
  void remember(const Signature& signature, const Plan& plan);
  std::shared_ptr<PlanCache> body_cache(const std::shared_ptr<const op::HostTask>& task);

  Engine& engine_;
  /// Replaced under both the engine's `compiling` and `mutex_`.
  std::shared_ptr<const Model> model_;
  const std::vector<ValueInfo> inputs_;
  const Options options_;
  const bool heeds_ties_;

  mutable std::mutex mutex_;
  /// Complete plans only, by number. The oldest that suits a request serves it, so that its bits stay the
  /// same.
  LruCache<std::int64_t, std::shared_ptr<const Plan>> plans_;
  /// The number of the plan that last served each.
  LruCache<Signature, std::int64_t> served_;

  /// Under the engine's `compiling`.
  opt::Ranges ranges_;
  /// Likewise. Plans of one model share the bodies of its host loops.
  std::vector<std::pair<const ModelNode*, std::weak_ptr<PlanCache>>> bodies_;
};

}  // namespace ingot::runtime
