//! Seeded choices, and the changes that they make to a valid input.

const EXTREMES: [u64; 12] =
    [0, 1, 8, 255, 4096, 1 << 28, u32::MAX as u64, 1 << 44, 1 << 48, i64::MAX as u64, 1 << 63, u64::MAX];

/// SplitMix64, so that a seed names a case for good.
pub struct Dice {
    state: u64,
    /// One roll in this many is rare.
    rarity: u64,
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self { state: seed, rarity: [4, 30, 1000][seed as usize % 3] }
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % bound
    }

    pub fn index(&mut self, len: usize) -> usize {
        self.below(len as u64) as usize
    }

    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.index(items.len())].clone()
    }

    pub fn is_rare(&mut self) -> bool {
        self.below(self.rarity) == 0
    }

    /// A number at which arithmetic tends to go wrong, or any other.
    pub fn extreme(&mut self) -> u64 {
        match self.below(4) {
            0 => self.below(u64::MAX) >> self.below(64),
            1 => self.pick(&EXTREMES).wrapping_sub(self.pick(&[1, 8])),
            _ => self.pick(&EXTREMES),
        }
    }

    /// Changes a few fields of a structure. A copy of another word makes cycles and aliases.
    pub fn damage(&mut self, bytes: &mut [u8]) {
        for _ in 0..=self.below(4) {
            let width = self.pick(&[1, 2, 4, 8, 8, 8]);
            let fields = bytes.len() / width;
            if fields == 0 {
                continue;
            }
            let [at, other] = [(); 2].map(|()| self.index(fields) * width);
            match self.below(4) {
                0 => bytes[at] ^= 1 << self.below(8),
                1 => bytes.copy_within(other..other + width, at),
                _ => bytes[at..at + width].copy_from_slice(&self.extreme().to_le_bytes()[..width]),
            }
        }
    }

    /// Cuts, repeats and adds to a text, with the `tokens` that its parser looks for.
    pub fn garble(&mut self, text: impl AsRef<[u8]>, tokens: &[&str]) -> Vec<u8> {
        let mut text = text.as_ref().to_vec();
        for _ in 0..=self.below(3) {
            let start = self.index(text.len() + 1);
            let part = start..text.len().min(start + self.pick(&[0, 0, 1, 2, 5, 12]));
            let replacement = match self.below(8) {
                0 => Vec::new(),
                1 => text[part.clone()].repeat(self.pick(&[2, 3, 20, 300])),
                2 => self.extreme().to_string().into_bytes(),
                3 => self.pick(&[&b"\xff"[..], "é".as_bytes(), b"\0", b"\n", b"\x1b"]).to_vec(),
                4 => self.pick(tokens).repeat(self.pick(&[2, 10, 50])).into_bytes(),
                _ => self.pick(tokens).into(),
            };
            text.splice(part, replacement);
        }
        text
    }

    pub fn garble_text(&mut self, text: &str, tokens: &[&str]) -> String {
        String::from_utf8_lossy(&self.garble(text, tokens)).into_owned()
    }
}
