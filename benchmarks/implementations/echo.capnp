@0xd3b1f6c27a90e845;

interface Echo {
  echo @0 (body :Data) -> (body :Data);
}
