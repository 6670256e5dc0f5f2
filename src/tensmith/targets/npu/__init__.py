"""Delegation to NPUs: regions of a graph as int8 TFLite files, for their makers' compilers."""
