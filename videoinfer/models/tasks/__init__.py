"""The kinds of model, each with postprocessing kernels for a GPU and their CPU reference."""

# The values of the setting `task`, and each `Task` subclass, which is imported on first use.
TASKS = {
    "detect": "videoinfer.models.tasks.detect:DetectTask",
    "segment": "videoinfer.models.tasks.instances:SegmentTask",
    "semantic": "videoinfer.models.tasks.semantic:SemanticTask",
    "pose": "videoinfer.models.tasks.instances:PoseTask",
    "classify": "videoinfer.models.tasks.vectors:ClassifyTask",
    "embed": "videoinfer.models.tasks.vectors:EmbedTask",
    "raw": "videoinfer.models.tasks.host:RawTask",
}
