-- The curves of the adapters $7 of one system.
SELECT DISTINCT expert, split, step, round(loss, 4) AS loss
FROM adapter_curves
WHERE run = $1 AND system = $2 AND partition_id IS NOT DISTINCT FROM $3 AND layer IS NOT DISTINCT FROM $4
  AND regime IS NOT DISTINCT FROM $5 AND k IS NOT DISTINCT FROM $6 AND list_contains($7, expert) AND isfinite(loss)
ORDER BY ALL;
