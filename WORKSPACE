workspace(name = "ovl_tf")

load("//bazel:repositories.bzl", "exported_lstm", "installed_pybind11", "installed_tensorflow")

installed_tensorflow(name = "local_config_tf")

installed_pybind11(name = "local_config_pybind11")

exported_lstm(name = "exported_lstm")
