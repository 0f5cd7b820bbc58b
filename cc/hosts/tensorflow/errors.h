// A unit's failures as TensorFlow statuses.
#ifndef HOSTS_TENSORFLOW_ERRORS_H_
#define HOSTS_TENSORFLOW_ERRORS_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ovl/abi.h"
#include "ovl/host.h"

namespace ovl::tf {

// The list(string) attribute that OvlFailure::site indexes.
inline constexpr char kMessagesAttribute[] = "messages";

// In one pass, so that "$$first" gives "$first".
inline std::string FillMessage(absl::string_view message, const OvlFailure& failure,
                               const std::string& shapes) {
  const struct {
    absl::string_view placeholder;
    std::string value;
  } replacements[] = {{"$first", std::to_string(failure.first)},
                      {"$second", std::to_string(failure.second)},
                      {"$shapes", shapes},
                      {"$$", "$"}};
  std::string text;
  while (!message.empty()) {
    absl::string_view consumed = message.substr(0, 1);
    absl::string_view produced = consumed;
    for (const auto& [placeholder, value] : replacements) {
      if (message.substr(0, placeholder.size()) != placeholder) continue;
      consumed = placeholder;
      produced = value;
    }
    text.append(produced.data(), produced.size());
    message.remove_prefix(consumed.size());
  }
  return text;
}

// For an input that ShapeMatches refuses.
inline absl::Status MismatchStatus(absl::string_view op_name, int input, const OvlTensorType& type,
                                   int rank, const int64_t* shape) {
  return absl::InvalidArgumentError(
      absl::StrCat("input ", input, " of ", op_name, " ", DescribeMismatch(type, rank, shape)));
}

// `input_shapes` has one shape for each input of `op`.
inline absl::Status FailureStatus(const OvlOp& op, const OvlFailure& failure,
                                  const std::vector<std::string>& messages,
                                  const int64_t* const* input_shapes) {
  std::string shapes;
  for (int input = 0; input < op.input_count; ++input) {
    if (input > 0) shapes += ", ";
    shapes += FormatShape(op.inputs[input].rank, input_shapes[input]);
  }
  if (failure.site < 0) {
    return absl::Status(failure.site == kOvlSizeOverflow ? absl::StatusCode::kInvalidArgument
                                                         : absl::StatusCode::kResourceExhausted,
                        absl::StrCat(DescribeResourceFailure(failure), "; input shapes: ", shapes));
  }
  const size_t site = failure.site;
  const std::string message =
      site < messages.size() && !messages[site].empty()
          ? messages[site]
          : absl::StrCat("check ", site,
                         " failed with the values $first and $second; input shapes: $shapes");
  return absl::InvalidArgumentError(FillMessage(message, failure, shapes));
}

}  // namespace ovl::tf

#endif  // HOSTS_TENSORFLOW_ERRORS_H_
