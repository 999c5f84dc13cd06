# Defaults for every dshost run on this machine. Models, config files and flags override them.
# `dshost --dry-run MODEL` checks this file and shows which values come from it.
# DSHOST_SITE_DEFAULTS names another file, or `none`.
#
# Settings that decide what a run learns, such as seed, precision or optim.lr, are refused here.
# A run that has begun keeps the defaults that it began with.

# Folders of plugins, searched after the user's. Relative paths start at this file's folder.
# plugin-dir: [/opt/site/dshost-plugins]

# Callbacks that every run loads. A user drops one with --no-plugin NAME.
# plugin: [tensorboard]

# Default callbacks to leave out. A user brings one back with --plugin NAME.
# no-plugin: [progress]

# threads: 8
# timeout: 30m

# A plugin's options count only in runs that load it.
# ckpt.every-minutes: 30
# ckpt.keep: 2
# mlflow.uri: https://mlflow.example.org
