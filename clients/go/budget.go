package freshrank

import "sync"

// A failure costs ten successes. Retries stop at half the budget, which is 20 failures from a full one.
const fullBudget, failureCost = 400, 10

// retryBudget keeps retries from multiplying the load on replicas that are all overloaded, as gRPC's proposal A6
// describes. Its zero value is full.
type retryBudget struct {
	mutex sync.Mutex
	spent int
}

func (b *retryBudget) recordSuccess() {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	b.spent = max(b.spent-1, 0)
}

// recordFailure reports whether the call may be sent again.
func (b *retryBudget) recordFailure() bool {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	b.spent = min(b.spent+failureCost, fullBudget)
	return b.spent < fullBudget/2
}
