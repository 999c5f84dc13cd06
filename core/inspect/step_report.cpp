#include "core/inspect/step_report.hpp"

#include <ATen/ops/linalg_vector_norm.h>

#include <dshost/sdk/tensor.hpp>
#include <iomanip>

#include "core/inspect/batch_notes.hpp"

namespace dshost {
namespace {

constexpr int kDigits = 9;  // enough to tell any two fp32 numbers apart
constexpr int kColumn = 17;

template <class... Cells>
void print_cells(std::ostream& out, const Cells&... cells) {
  ((out << std::left << std::setw(kColumn) << cells), ...);
}

// The C library prints the sign of a NaN, which means nothing.
double plain(double number) { return std::isnan(number) ? std::abs(number) : number; }

std::string fate_of(const StepNumbers& numbers, double loss_scale) {
  if (numbers.verdict() == Verdict::kOverflow && loss_scale > 1) {
    return c10::str("it overflows at the loss scale ", loss_scale, ", and makes no update");
  }
  if (numbers.is_skipped_spike) return "it is a spike, and makes no update";
  if (numbers.sums.weight == 0) return "every label in it is ignored, and it makes no update";
  return numbers.verdict() == Verdict::kUpdate ? "it makes an update"
                                               : "it is not finite, and makes no update";
}

}  // namespace

void StepReport::run(int32_t pass, const Attempt& attempt) {
  const bool is_wanted = uses_.state.step + 1 == step_;
  BatchNotes notes;
  StepNumbers* numbers = nullptr;
  const Attempt noted = [&](BatchNotes* inner_notes) -> StepNumbers& {
    if (!is_wanted) return *(numbers = &attempt(inner_notes));
    notes.clear();
    numbers = &attempt(&notes);
    if (inner_notes != nullptr) *inner_notes = notes;
    return *numbers;
  };
  if (uses_.inner != nullptr) {
    uses_.inner->run(pass, noted);
  } else {
    noted(nullptr);
  }
  if (numbers->verdict() == Verdict::kUpdate) {
    uses_.history.compare(uses_.state.step + 1, pass, numbers->norm);
  }
  if (!is_wanted) return;

  uses_.out << std::setprecision(kDigits) << (std::exchange(has_printed_, true) ? "\n" : "");
  print_summary(pass, *numbers);
  print_batches(notes, *numbers);
  print_parameters(pass, *numbers);
  uses_.out.flush();
  if (numbers->verdict() == Verdict::kUpdate) uses_.requests.agree(DSH_REQUEST_SUSPEND);
}

void StepReport::print_summary(int32_t pass, const StepNumbers& numbers) const {
  uses_.out << "Step " << step_ << ", in epoch " << uses_.state.epoch << ": "
            << fate_of(numbers, uses_.state.loss_scale) << ".\n"
            << uses_.weights.config().losses[pass] << ": " << plain(numbers.mean_loss())
            << "\ngradient norm: " << plain(numbers.norm) << "\n";
}

void StepReport::print_batches(const BatchNotes& notes, const StepNumbers& numbers) const {
  std::ostream& out = uses_.out << '\n';
  print_cells(out, "micro-batch", "loss", "gradient norm");
  out << "samples\n";
  for (size_t i = 0; i < notes.size(); ++i) {
    const BatchNote& note = notes[i];
    const double weight = note.weight.read();
    print_cells(out, i, plain(note.loss.read() / weight),
                plain(gradient_norm(note) / numbers.factor / weight));
    const char* separator = "";
    for (const int64_t key : note.keys) out << std::exchange(separator, " ") << key;
    out << '\n';
  }
}

void StepReport::print_parameters(int32_t pass, const StepNumbers& numbers) const {
  std::ostream& out = uses_.out << '\n';
  print_cells(out, "gradient norm");
  out << "parameter\n";
  for (const Weight& weight : uses_.weights.all()) {
    if (weight.pass != pass || weight.slice == nullptr) continue;
    const at::Tensor gradient = borrow(weight.slice->gradient);
    if (gradient.defined()) {
      const at::Tensor norm = at::linalg_vector_norm(gradient, 2, std::nullopt, false, at::kDouble);
      print_cells(out, plain(norm.item<double>() / numbers.factor / numbers.sums.weight));
    } else {
      print_cells(out, "unused");
    }
    out << weight.name() << '\n';
  }
}

}  // namespace dshost
