"""Operations on objects of any kind: get, list, search, watch, wait, logs, apply and delete."""
