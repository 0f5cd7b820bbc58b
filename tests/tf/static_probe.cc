// Registers the probe unit as an exported library does. It is compiled after probe_unit.cc.
#include "ovl/tensorflow/op_kernel.h"
#include "tensorflow/core/framework/op.h"

#define REGISTER_PROBE(name)                                         \
  REGISTER_OP(name)                                                  \
      .Input("values: float")                                        \
      .Input("command: int64")                                       \
      .Output("doubled: float")                                      \
      .Output("flat: float")                                         \
      .Output("threads: int64")                                      \
      .Attr("messages: list(string) = ['static $first']")            \
      .SetShapeFn(ovl::tf::ShapeFunction(ovl_op()));                 \
  REGISTER_KERNEL_BUILDER(Name(name).Device(tensorflow::DEVICE_CPU), \
                          ovl::tf::StaticOpKernel<ovl_op>)

REGISTER_PROBE("OvlProbeStaticOnly");
REGISTER_PROBE("OvlProbeStaticFirst");
REGISTER_PROBE("OvlProbeStaticSecond");
