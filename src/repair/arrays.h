#pragma once

#include "io/sink.h"
#include "scan/reader.h"

namespace whynan::scan {

// With an imputation, these fill in the non-finite values and the codes for "no data" that the
// rules object to: by column in an array of two axes. Without one, they copy the file.
void repair_npy(const Input& input, const Repairing& repairing, io::Sink& sink);
void repair_npz(const Input& input, const Repairing& repairing, io::Sink& sink);

}  // namespace whynan::scan
