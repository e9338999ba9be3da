"""How an answer is run and judged: the frame, and the helpers that the labs' checks share."""
