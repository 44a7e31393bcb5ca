-- The adapters that have a loss curve. Of the one adapter's learning rates, the chosen one comes first.
-- `start` is the step at which a branch leaves its trunk.
SELECT system, partition_id, layer, k, regime, expert,
       if(regexp_matches(expert, '^c\d+$'), trunk_steps, 0) AS start
FROM (
    SELECT *, coalesce(max(steps) FILTER (expert = 'trunk') OVER (PARTITION BY system, partition_id, layer, regime), 0)
                  AS trunk_steps
    FROM adapters
    WHERE run = $1
)
WHERE path IN (SELECT 'artifacts/adapter/' || key FROM stored.adapter_curves)
ORDER BY expert IN (
             SELECT 'rate ' || value FROM choices WHERE run = $1 AND setting = 'single_adapter rate' AND chosen
         ) DESC,
         system, partition_id, layer, k, regime, length(expert), expert;
