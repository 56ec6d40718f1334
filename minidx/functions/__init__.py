"""Compiled functions: the one way from Python to a program. Models and trainers use it too."""
