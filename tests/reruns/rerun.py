"""Run a study again, and count what that builds."""

from studies import stages_built, written

from flows.config import StudyConfig
from flows.study import study

RESULTS = "SELECT expert, sample_id, answer, score FROM answers ORDER BY ALL"
EXPERTS = {"adapter": 3, "answers": 3, "scores": 1}
PARTITION = {"vectors": 1, "reduced": 1, "points": 1, "partition": 1, "head": 1}
# A head also reads the average vectors.
FROM_STATES = {"states": 1, "shards": 1, "funnel": 1, **PARTITION, "vectors": 2}
OMISSIONS = {"omissions": 1}  # a run that trains no expert cuts no answer, so its list is another


def rebuilt(workspace, config, until=None):
    before = written(workspace)
    study(StudyConfig.parse(config), str(workspace), until)
    return stages_built(workspace, before)
