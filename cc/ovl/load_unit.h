// Loading a cached unit into a host.
#ifndef OVL_LOAD_UNIT_H_
#define OVL_LOAD_UNIT_H_

#include <dlfcn.h>

#include <string>

#include "ovl/abi.h"

namespace ovl {

// The unit's op, which stays loaded for good, or null with the reason in `error`.
inline const OvlOp* LoadUnit(const std::string& path, std::string* error) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    *error = std::string("could not load an operator's library: ") + dlerror();
    return nullptr;
  }
  const auto entry_point = reinterpret_cast<OvlEntryPoint>(dlsym(library, "ovl_op"));
  const OvlOp* op = entry_point == nullptr ? nullptr : entry_point();
  if (op != nullptr && op->abi_version == kOvlAbiVersion) return op;
  *error = path + " is not an operator's library for this version of ovl_tf";
  dlclose(library);
  return nullptr;
}

}  // namespace ovl

#endif  // OVL_LOAD_UNIT_H_
