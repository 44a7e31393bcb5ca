-- The latest run of each name and flow. So a latency run does not hide the study of the same name.
CREATE VIEW stored.latest AS
FROM history.runs QUALIFY row_number() OVER (PARTITION BY run, flow ORDER BY started DESC, run_id DESC) = 1;

CREATE VIEW main.runs AS FROM stored.latest WHERE flow = 'study';

CREATE VIEW main.latency AS
SELECT * EXCLUDE (run_id) FROM history.latency SEMI JOIN stored.latest USING (run_id);

CREATE VIEW main.tasks AS
SELECT * EXCLUDE (run_id) FROM history.tasks SEMI JOIN stored.latest USING (run_id);

CREATE VIEW main.packages AS
SELECT * EXCLUDE (run_id) FROM history.packages SEMI JOIN stored.latest USING (run_id);

CREATE VIEW main.models AS
SELECT * EXCLUDE (run_id) FROM history.models SEMI JOIN stored.latest USING (run_id);

CREATE VIEW main.samples AS
SELECT * EXCLUDE (run_id) FROM history.samples SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.omissions AS
SELECT * EXCLUDE (run_id) FROM history.omissions SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.tags AS
SELECT * EXCLUDE (run_id) FROM history.tags SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.points AS
SELECT * EXCLUDE (run_id) FROM history.points SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.funnel_curves AS
SELECT * EXCLUDE (run_id) FROM history.funnel_curves SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.choices AS
SELECT * EXCLUDE (run_id) FROM history.choices SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.partitions AS
SELECT * EXCLUDE (run_id) FROM history.partitions SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.assignments AS
SELECT * EXCLUDE (run_id) FROM history.assignments SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.routes AS
SELECT * EXCLUDE (run_id) FROM history.routes SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.adapters AS
SELECT * EXCLUDE (run_id) FROM history.adapters SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.adapter_curves AS
SELECT * EXCLUDE (run_id) FROM history.adapter_curves SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.compute AS
SELECT * EXCLUDE (run_id) FROM history.compute SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.answers AS
SELECT * EXCLUDE (run_id) FROM history.answers SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.scores AS
SELECT * EXCLUDE (run_id) FROM history.scores SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.confidences AS
SELECT * EXCLUDE (run_id) FROM history.confidences SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.coverage AS
SELECT * EXCLUDE (run_id) FROM history.coverage SEMI JOIN main.runs USING (run_id);

CREATE VIEW main.language_scores AS
SELECT * EXCLUDE (run_id) FROM history.language_scores SEMI JOIN main.runs USING (run_id);
