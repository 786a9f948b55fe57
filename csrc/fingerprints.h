// Digests of what the kernels give for fixed inputs. Every build, on any processor, gives the same.
#pragma once

#include <map>
#include <string>

#include "kernels/kernels.h"

namespace outsize {

// Of the quantised matmuls alone. It takes a few milliseconds.
uint64_t quantised_fingerprint(const Kernels& kernels, Team& team);
std::map<std::string, uint64_t> fingerprints(const Kernels& kernels, Team& team);

}  // namespace outsize
