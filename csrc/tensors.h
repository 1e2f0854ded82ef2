// Reads PyTorch tensors as Arrays through DLPack's C exchange table, a versioned ABI that needs no linking.
#pragma once

#include <pybind11/pybind11.h>

#include "array.h"

namespace fastlm {

// Finds the table. Called once, as the module loads.
void connect_to_pytorch();

// None gives an absent Array. More axes than an Array has become one, whose stride is 1 only if there are no
// gaps.
Array array_of(pybind11::handle tensor);

}  // namespace fastlm
