// Calls the driver through cgo from goroutines whose stacks grow, move and change threads.
package main

// #include "small_driver.h"
// static int ask_too_much(void) { return allocate_and_free(TOO_MANY_BYTES); }
// static int ask_what_fits(void) { return allocate_and_free(FITTING_BYTES); }
import "C"

import (
	"fmt"
	"runtime"
	"sync"
)

var turn sync.Mutex

func descend(depth int) byte {
	var ballast [4096]byte
	turn.Lock()
	if C.ask_what_fits() != 0 {
		panic("the driver refused")
	}
	turn.Unlock()
	runtime.Gosched()
	if depth > 0 {
		ballast[depth] = descend(depth - 1)
	}
	return ballast[depth/2]
}

func main() {
	C.start_driver()
	if C.ask_too_much() != 0 {
		fmt.Println("refused")
	}
	var running sync.WaitGroup
	for started := 0; started < 8; started++ {
		running.Add(1)
		go func() {
			descend(100)
			runtime.GC()
			running.Done()
		}()
	}
	running.Wait()
	fmt.Println("allocated")
}
