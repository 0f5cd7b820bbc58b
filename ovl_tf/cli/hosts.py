"""The hosts that the command line reports on and builds for."""

from ovl_tf.hosts.tensorflow import installation as tensorflow

HOSTS = (tensorflow,)
export_model = tensorflow.export_model
