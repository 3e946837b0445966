package discovery

import (
	"encoding/binary"
	"testing"
)

func FuzzParseListener(f *testing.F) {
	size := binary.Size(diagReply{})
	f.Add(append(make([]byte, size), 12, 0, diagCgroupID, 0, 7, 0, 0, 0, 0, 0, 0, 0))
	f.Fuzz(func(t *testing.T, data []byte) {
		if socket, err := parseListener(data); (err == nil) != (len(data) >= size) {
			t.Errorf("%d bytes give %+v, %v", len(data), socket, err)
		}
	})
}
