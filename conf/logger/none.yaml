# Every run writes metrics.jsonl, whatever its logger.
name: none
