// Ranks five items for one user: go run ./example localhost:8001
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"freshrank.invalid/freshrank"
)

func main() {
	client, err := freshrank.NewClient(freshrank.Config{Targets: os.Args[1:], Monotonic: true})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	items := []int64{4, 3, 2, 1, 0}
	user := freshrank.Tensors{"user_id": freshrank.NewTensor([]int64{2})}
	candidates := freshrank.Tensors{"item_id": freshrank.NewTensor(items)}
	best, err := client.Rank(ctx, "ranker", user, candidates, 3)
	if err != nil {
		log.Fatal(err)
	}
	scores, err := freshrank.Values[float32](best.Outputs["score"])
	if err != nil {
		log.Fatal(err)
	}
	for i, position := range best.Positions {
		fmt.Printf("item %d scores %.1f in version %d\n", items[position], scores[i], best.Version)
	}
}
