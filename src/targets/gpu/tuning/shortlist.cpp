#include "targets/gpu/tuning/shortlist.h"

#include <omp.h>

#include <algorithm>
#include <functional>
#include <set>

#include "base/hash.h"

namespace ingot::gpu {
namespace {

using Entry = StepChoice::Entry;

constexpr int exhaustive_per_family = 32;
constexpr int quick_per_family = 12;
constexpr int quick_library_calls = 2;
/// A library plans its calls on one thread, and may take a tenth of a second for each.
constexpr std::size_t quick_library_steps = 24;

/// A matrix kernel takes about a second to compile, so this many keep quick tuning to about four.
std::size_t quick_kernel_budget() { return std::clamp(4 * omp_get_max_threads(), 16, 96); }

std::vector<Entry*> first_of_family(StepChoice& choice, KernelFamily family, int count) {
  std::vector<Entry*> found;
  for (Entry& entry : choice.entries()) {
    if (entry.candidate.family == family && std::ssize(found) < count) found.push_back(&entry);
  }
  return found;
}

void list_exhaustively(StepChoice& choice) {
  for (const KernelFamily family : {KernelFamily::portable, KernelFamily::native, KernelFamily::vendor}) {
    const std::vector<Entry*> entries = first_of_family(choice, family, exhaustive_per_family);
    for (Entry* entry : entries) entry->is_listed = entry->is_allowed || entry == entries.front();
  }
}

/// Compiling a kernel costs hundreds of times what timing it does, and steps of different sizes share
/// kernels. So quick tuning rations distinct kernels, and times each wherever it stands a chance.
class QuickLists {
 public:
  void add_group(StepChoice& choice, std::size_t steps) {
    Entry& favourite = choice.favourite();
    consider_library(choice, static_cast<double>(steps) * favourite.candidate.microseconds);
    if (favourite.candidate.family != KernelFamily::vendor) list(choice, favourite);
    list_a_portable_one(choice);
    // A region's steps cost no further kernels, so its own best takes the favourite's share of the budget.
    for (Entry* entry : first_of_family(choice, KernelFamily::native, choice.parts().empty() ? 0 : 1)) {
      if (entry->candidate.microseconds <= 1.5 * favourite.candidate.microseconds) list(choice, *entry);
    }
    for (const KernelFamily family : {KernelFamily::portable, KernelFamily::native}) {
      int rank = 0;
      for (Entry* entry : first_of_family(choice, family, quick_per_family)) {
        const double handicap = entry->candidate.microseconds / favourite.candidate.microseconds;
        if (!entry->is_allowed || !(handicap <= widest_misjudgement)) continue;
        // Kernels for one architecture seldom lose to portable ones that look as good.
        const double doubt = ++rank * handicap * handicap * (family == favourite.candidate.family ? 1 : 8);
        hopefuls_.push_back(
            {&choice, entry, static_cast<double>(steps) * favourite.candidate.microseconds / doubt});
      }
    }
  }

  void spend(std::size_t budget) {
    std::ranges::stable_sort(library_steps_, std::greater(), &Hopeful::promise);
    library_steps_.resize(std::min(library_steps_.size(), quick_library_steps));
    for (const Hopeful& step : library_steps_) list_library(*step.choice);

    // A large model's favourites alone would use up the budget.
    budget = std::max(budget, kernels_.size() + budget / 2);
    std::ranges::stable_sort(hopefuls_, std::greater(), &Hopeful::promise);
    for (const auto& [choice, entry, promise] : hopefuls_) {
      if (kernels_.size() < budget || is_free(*choice, *entry)) list(*choice, *entry);
    }
  }

 private:
  struct Hopeful {
    StepChoice* choice;
    Entry* entry;
    /// In proportion to the time that timing it can be expected to save.
    double promise;
  };

  static void list_library(StepChoice& choice) {
    for (Entry* entry : first_of_family(choice, KernelFamily::vendor, quick_library_calls))
      entry->is_listed = true;
  }

  void consider_library(StepChoice& choice, double microseconds) {
    const KernelFamily favoured = choice.favourite().candidate.family;
    if (favoured == KernelFamily::vendor) return list_library(choice);
    for (Entry* entry : first_of_family(choice, KernelFamily::vendor, 1))
      library_steps_.push_back({&choice, entry, microseconds / (favoured == KernelFamily::native ? 8 : 1)});
  }

  static std::set<std::string> kernels_of(StepChoice& choice, Entry& entry) {
    std::vector<const Kernel*> kernels;
    if (choice.write(entry)) collect_kernels(entry.launches, kernels);
    std::set<std::string> keys;
    for (const Kernel* kernel : kernels) keys.insert(kernel->name + digest(kernel->source));
    return keys;
  }

  bool is_free(StepChoice& choice, Entry& entry) const {
    const std::set<std::string> needed = kernels_of(choice, entry);
    return !needed.empty() && std::includes(kernels_.begin(), kernels_.end(), needed.begin(), needed.end());
  }

  void list(StepChoice& choice, Entry& entry) {
    kernels_.merge(kernels_of(choice, entry));
    entry.is_listed = true;
  }

  void list_a_portable_one(StepChoice& choice) {
    const std::vector<Entry*> portable = first_of_family(choice, KernelFamily::portable, quick_per_family);
    const auto free =
        std::find_if(portable.begin(), portable.end(), [&](Entry* entry) { return is_free(choice, *entry); });
    list(choice, free != portable.end() ? **free : *portable.at(0));
  }

  std::set<std::string> kernels_;
  std::vector<Hopeful> hopefuls_;
  std::vector<Hopeful> library_steps_;
};

}  // namespace

void draw_up_shortlists(const StepGroups& groups, Tune tune) {
  QuickLists quick;
  for (const auto& [key, group] : groups) {
    if (tune == Tune::exhaustive) {
      list_exhaustively(*group.front());
    } else {
      quick.add_group(*group.front(), group.size());
    }
  }
  quick.spend(quick_kernel_budget());
}

}  // namespace ingot::gpu
