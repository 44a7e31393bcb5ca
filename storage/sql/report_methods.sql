-- Every representation, baseline and timed method that a run's figures can show.
SELECT representation AS method FROM partitions WHERE run = $1
UNION SELECT coalesce(representation, system) FROM scores WHERE run = $1
UNION SELECT method FROM latency WHERE run = $1;
