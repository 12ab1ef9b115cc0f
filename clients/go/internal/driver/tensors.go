package main

import (
	"fmt"
	"strconv"

	"freshrank.invalid/freshrank"
)

// tensor has each element as text, so that no JSON library rounds one.
type tensor struct {
	Datatype string   `json:"datatype"`
	Shape    []int64  `json:"shape"`
	Data     []string `json:"data"`
}

type converter struct {
	read  func(tensor) freshrank.Tensor
	write func(freshrank.Tensor) []string
}

var converters = map[string]converter{
	"BOOL": converterOf[bool](), "BYTES": converterOf[string](),
	"INT8": converterOf[int8](), "INT16": converterOf[int16](),
	"INT32": converterOf[int32](), "INT64": converterOf[int64](),
	"UINT8": converterOf[uint8](), "UINT16": converterOf[uint16](),
	"UINT32": converterOf[uint32](), "UINT64": converterOf[uint64](),
	"FP16": converterOf[freshrank.Float16](), "FP32": converterOf[float32](), "FP64": converterOf[float64](),
}

func converterOf[T freshrank.Element]() converter {
	return converter{
		read: func(t tensor) freshrank.Tensor {
			values := make([]T, len(t.Data))
			for i, text := range t.Data {
				switch value := any(&values[i]).(type) {
				case *string:
					*value = text
				case *float32:
					*value = float32(must(strconv.ParseFloat(text, 32)))
				default:
					must(fmt.Sscan(text, value))
				}
			}
			return freshrank.NewTensor(values, t.Shape...)
		},
		write: func(t freshrank.Tensor) []string {
			texts := []string{}
			for _, value := range must(freshrank.Values[T](t)) {
				texts = append(texts, fmt.Sprint(value))
			}
			return texts
		},
	}
}

func read(tensors map[string]tensor) freshrank.Tensors {
	made := freshrank.Tensors{}
	for name, t := range tensors {
		made[name] = converters[t.Datatype].read(t)
	}
	return made
}

func write(tensors freshrank.Tensors) map[string]tensor {
	written := map[string]tensor{}
	for name, t := range tensors {
		written[name] = tensor{t.Datatype(), t.Shape(), converters[t.Datatype()].write(t)}
	}
	return written
}
