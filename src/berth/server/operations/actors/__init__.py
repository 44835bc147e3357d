"""Operations on actors: their lifecycle, and the commands and files inside them."""
