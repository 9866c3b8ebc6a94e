"""A model as the cluster is told of it."""

from runner.models.files import ModelFiles
from runner.models.metadata import read_facts, weight_files, weights_size
from runner.models.profile import Profile
from tutti_proto.cluster_pb2 import ModelInfo


def describe(files: ModelFiles, profile: Profile) -> ModelInfo:
    """Without `vocabulary_hash`, which takes a tokenizer."""
    facts = read_facts(files.path)
    return ModelInfo(
        name=files.name,
        context=profile.context,
        reasons=profile.reasoning_format is not None,
        toggleable=profile.toggleable,
        efforts=profile.efforts,
        default_effort=profile.default_effort,
        calls_tools=profile.call_format is not None,
        builtin_tools=profile.builtin_tools,
        embedding_size=profile.embedding_size,
        architecture=facts.architecture,
        size_bytes=weights_size(files.path),
        modified=max(0, *(int(file.stat().st_mtime) for file in weight_files(files.path))),
        quantization=facts.quantization,
    )
