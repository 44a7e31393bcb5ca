-- All runs, told apart by run_id.
CREATE SCHEMA history;

CREATE VIEW stored.uses AS
SELECT r.run, a.* REPLACE (coalesce(sweep, false) AS sweep)
FROM stored.runs r JOIN stored.run_artifacts a USING (run_id);

CREATE VIEW history.runs AS
SELECT * EXCLUDE (packages, bundle), (config ->> '$.seed')::BIGINT AS seed, bundle FROM stored.runs;

CREATE VIEW history.tasks AS
SELECT run, flow, t.* FROM stored.runs JOIN stored.tasks t USING (run_id);

CREATE VIEW history.packages AS
SELECT run, run_id, flow, entry.key AS package, entry.value ->> '$' AS version
FROM stored.runs, json_each(packages) entry;

-- A section whose model the run did not use has no resolved revision, and is left out.
CREATE VIEW history.models AS
SELECT run, run_id, flow, entry.key AS role, entry.value ->> 'model' AS model, entry.value ->> 'revision' AS revision
FROM stored.runs, json_each(config) entry
WHERE coalesce(entry.value ->> 'revision', entry.value ->> 'url') NOT NULL;

CREATE VIEW history.omissions AS
SELECT run, run_id, t.* EXCLUDE (key) FROM stored.uses JOIN stored.omissions t USING (key);

CREATE VIEW history.tags AS
SELECT run, run_id, t.* EXCLUDE (key) FROM stored.uses JOIN stored.tags t USING (key);

CREATE VIEW history.samples AS
SELECT u.run, run_id, t.* EXCLUDE (key) REPLACE (coalesce(t.topic, tags.topic) AS topic),
       CASE WHEN t.topic NOT NULL THEN 'data' WHEN tags.topic NOT NULL THEN tags.tagger END AS tagger
FROM stored.uses u JOIN stored.samples t USING (key) LEFT JOIN history.tags USING (run_id, sample_id);

CREATE VIEW history.funnel_curves AS
SELECT run, run_id, layer, t.* EXCLUDE (key), seed FROM stored.uses JOIN stored.funnel_curves t USING (key);

CREATE VIEW history.choices AS
SELECT run, run_id, t.* EXCLUDE (key) FROM stored.uses JOIN stored.choices t USING (key);

CREATE VIEW history.partitions AS
SELECT run, run_id, partition_id, representation, layer, k, seed, reducer, sweep
FROM stored.uses WHERE stage = 'partition';

CREATE VIEW history.assignments AS
SELECT run, run_id, partition_id, representation, layer, k, seed, reducer, t.* EXCLUDE (key), sweep
FROM stored.uses JOIN stored.assignments t USING (key);

CREATE VIEW history.routes AS
SELECT run, run_id, partition_id, representation, layer, k, seed, reducer, t.* EXCLUDE (key), sweep
FROM stored.uses JOIN stored.routes t USING (key);

CREATE VIEW history.points AS
SELECT run, run_id, partition_id, representation, layer, k, seed, reducer, t.* EXCLUDE (key), sweep
FROM stored.uses JOIN stored.points t USING (key);

CREATE VIEW history.latency AS
SELECT run, run_id, partition_id, t.* EXCLUDE (key) FROM stored.uses JOIN stored.latency t USING (key);

CREATE VIEW history.adapters AS
SELECT run, run_id, system, partition_id, representation, layer, k, regime, expert,
       t.* EXCLUDE (key, kept_step, levelled),
       'artifacts/adapter/' || t.key AS path, coalesce(kept_step, steps) AS kept_step, levelled
FROM stored.uses JOIN stored.adapters t USING (key);

-- Each adapter counts its own steps, so a branch starts at 0.
CREATE VIEW history.adapter_curves AS
SELECT run, run_id, system, partition_id, representation, layer, k, regime, expert, t.* EXCLUDE (key)
FROM stored.uses JOIN stored.adapter_curves t USING (key);

CREATE VIEW history.compute AS
SELECT run, run_id, system, partition_id, representation, layer, k, regime, t.* EXCLUDE (key)
FROM stored.uses JOIN stored.compute t USING (key);

CREATE VIEW history.answers AS
SELECT run, run_id, system, partition_id, representation, layer, k, regime, t.* EXCLUDE (key)
FROM stored.uses JOIN stored.answers t USING (key);

CREATE VIEW history.scores AS
SELECT run, run_id, system, partition_id, representation, layer, k, regime, t.* EXCLUDE (key)
FROM stored.uses JOIN stored.scores t USING (key);

CREATE VIEW history.confidences AS
SELECT run, run_id, system, t.* EXCLUDE (key) FROM stored.uses JOIN stored.confidences t USING (key);

CREATE VIEW history.coverage AS
SELECT run, run_id, system, t.* EXCLUDE (key) FROM stored.uses JOIN stored.coverage t USING (key);

-- Each system's mean score by the language of the question. A failed verdict is not counted in n.
CREATE VIEW history.language_scores AS
SELECT a.run, run_id, system, partition_id, representation, layer, k, regime,
       coalesce(language, 'unknown') AS language, scorer, count(score)::INTEGER AS n,
       (count(*) - count(score))::INTEGER AS failed, avg(score) AS score
FROM history.answers a JOIN history.samples USING (run_id, sample_id)
GROUP BY ALL;
