//! The fuzzer's checks, on a fixed series of random inputs.

mod support;

#[test]
fn random_callers_break_nothing_and_leave_nothing_behind() {
    let mut state = 0x5eed_u64;
    let mut byte = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 56) as u8
    };
    let mut delivered = 0;
    for length in 0..1500 {
        // Half the bytes are small, as the lengths and flags in real messages are.
        let input = Vec::from_iter((0..length).map(|_| if byte() < 128 { byte() % 4 } else { byte() }));
        delivered += support::exercise::exercise(&input);
    }
    assert!(delivered > 1000, "only {delivered} messages got through, so the inputs test little");
}
