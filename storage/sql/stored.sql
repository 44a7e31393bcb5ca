-- Every run's record, and each artifact's rows. These are stored once, however many runs use them.
CREATE SCHEMA stored;

CREATE TABLE stored.runs (
    run VARCHAR, run_id VARCHAR, flow VARCHAR, started TIMESTAMP, ended TIMESTAMP, state VARCHAR,
    error VARCHAR, config JSON, packages JSON, bundle VARCHAR
);

CREATE TABLE stored.tasks (
    run_id VARCHAR, stage VARCHAR, task VARCHAR, state VARCHAR, host VARCHAR, seconds DOUBLE,
    peak_memory_mb DOUBLE, peak_gpu_mb DOUBLE, error VARCHAR
);

-- The columns under which one run shows an artifact.
CREATE TABLE stored.run_artifacts (
    run_id VARCHAR, stage VARCHAR, key VARCHAR, system VARCHAR, partition_id VARCHAR, representation VARCHAR,
    layer INTEGER, k INTEGER, seed BIGINT, reducer VARCHAR, sweep BOOLEAN, regime VARCHAR, expert VARCHAR
);

CREATE TABLE stored.samples (
    key VARCHAR, sample_id VARCHAR, source VARCHAR, split VARCHAR, language VARCHAR, format VARCHAR,
    topic VARCHAR, question VARCHAR, answer VARCHAR, choices VARCHAR[], history JSON, tools JSON,
    metadata JSON, id VARCHAR, "group" VARCHAR, unit VARCHAR, language_detected BOOLEAN, tool_turns JSON,
    message JSON
);

CREATE TABLE stored.omissions (
    key VARCHAR, source VARCHAR, file VARCHAR, place VARCHAR, kind VARCHAR, reason VARCHAR, sample_id VARCHAR
);

CREATE TABLE stored.tags (
    key VARCHAR, sample_id VARCHAR, topic VARCHAR, tagger VARCHAR, failure VARCHAR, detail VARCHAR
);

CREATE TABLE stored.choices (
    key VARCHAR, setting VARCHAR, value VARCHAR, score DOUBLE, chosen BOOLEAN, reason VARCHAR
);

CREATE TABLE stored.points (key VARCHAR, sample_id VARCHAR, x DOUBLE, y DOUBLE);

CREATE TABLE stored.funnel_curves (key VARCHAR, epoch INTEGER, split VARCHAR, loss DOUBLE, cosine DOUBLE);

CREATE TABLE stored.assignments (key VARCHAR, sample_id VARCHAR, cluster INTEGER);

CREATE TABLE stored.routes (
    key VARCHAR, sample_id VARCHAR, cluster INTEGER, confidence DOUBLE, distance DOUBLE, fallback BOOLEAN
);

CREATE TABLE stored.latency (
    key VARCHAR, method VARCHAR, engine VARCHAR, prompt_tokens INTEGER, stage VARCHAR, repeat INTEGER,
    milliseconds DOUBLE
);

CREATE TABLE stored.adapters (
    key VARCHAR, first_block INTEGER, steps INTEGER, train_rows INTEGER, validation_rows INTEGER,
    train_loss DOUBLE, validation_loss DOUBLE, kept_step INTEGER, levelled BOOLEAN
);

CREATE TABLE stored.adapter_curves (key VARCHAR, step INTEGER, split VARCHAR, loss DOUBLE);

CREATE TABLE stored.compute (key VARCHAR, part VARCHAR, steps INTEGER, seconds DOUBLE);

CREATE TABLE stored.answers (
    key VARCHAR, sample_id VARCHAR, expert VARCHAR, answer VARCHAR, scorer VARCHAR, score DOUBLE,
    failure VARCHAR, reason VARCHAR
);

CREATE TABLE stored.confidences (
    key VARCHAR, sample_id VARCHAR, probability DOUBLE, answer_confidence DOUBLE, correct BOOLEAN,
    fallback BOOLEAN
);

CREATE TABLE stored.coverage (
    key VARCHAR, target_accuracy DOUBLE, threshold DOUBLE, share DOUBLE, accuracy DOUBLE
);

CREATE TABLE stored.scores (
    key VARCHAR, source VARCHAR, scorer VARCHAR, n INTEGER, score DOUBLE, ci_low DOUBLE, ci_high DOUBLE,
    failed INTEGER
);
