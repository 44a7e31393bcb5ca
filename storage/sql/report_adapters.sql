-- The adapters that have a loss curve. `start` is the step at which a branch leaves its trunk.
SELECT system, partition_id, layer, k, regime, expert,
       if(regexp_matches(expert, '^(c\d+|single_adapter)$'), trunk_steps, 0) AS start
FROM (
    SELECT *, coalesce(max(steps) FILTER (expert = 'trunk') OVER (PARTITION BY system, partition_id, layer, k, regime), 0)
                  AS trunk_steps
    FROM adapters
    WHERE run = $1
)
WHERE path IN (SELECT 'artifacts/adapter/' || key FROM stored.adapter_curves)
ORDER BY system, partition_id, layer, k, regime, expert = 'trunk', length(expert), expert;
