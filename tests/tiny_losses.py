"""Lets losses of a few hundred logits be chunked, so that their tests are quick."""

from dataclasses import replace

from tcompile.machine import backends
from tcompile.machine.backends import ChunkSizes
from tcompile.passes import pipeline
from tcompile.passes.losses.chunk import chunk_losses


def chunk_tiny_losses(monkeypatch, nbytes):
    """Gives a list that gets an item for each loss found: its obstacle, or None if it is chunked."""
    obstacles = []

    def recording(graph, options):
        graph = chunk_losses(graph, options)
        obstacles.extend(note.obstacle for note in graph.notes if note.rewrite == "chunked loss")
        return graph

    for name, traits in backends.TRAITS.items():
        monkeypatch.setitem(backends.TRAITS, name, replace(traits, logits=ChunkSizes(nbytes, 6, 0)))
    monkeypatch.setattr("tcompile.codegen.backends.remembered", lambda *given: given[3]())
    passes = [recording if each is chunk_losses else each for each in pipeline.PASSES]
    monkeypatch.setattr(pipeline, "PASSES", passes)
    return obstacles
