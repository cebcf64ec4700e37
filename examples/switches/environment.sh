#!/bin/sh
# One variable profiles any Lightning script.
PROFILE_LAYERS="steps=2,10 window=2" python "$(dirname "$0")/lightning_cli.py" fit
