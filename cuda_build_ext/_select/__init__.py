"""Pure decisions: facts and settings in, a choice with its reason out."""
