//! Counts that go down again when what they count is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Clone, Default)]
pub struct Meter(Arc<AtomicUsize>);

impl Meter {
    pub fn total(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn charge(&self, amount: usize) -> Charge {
        self.0.fetch_add(amount, Relaxed);
        Charge { meter: self.clone(), amount }
    }
}

/// A part of a meter's total, for as long as it lives.
pub struct Charge {
    meter: Meter,
    amount: usize,
}

impl Charge {
    pub fn set(&mut self, amount: usize) {
        self.meter.0.fetch_add(amount.wrapping_sub(self.amount), Relaxed);
        self.amount = amount;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
