# For trying things.
extends: modernbert-tiny
model: {family: eurobert, window: null}
