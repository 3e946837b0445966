package loadgen

import (
	"bufio"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"
)

func TestHTTPRepliesAreSkippedToTheirEnd(t *testing.T) {
	const ok, next = "HTTP/1.1 200 OK\r\n", "next"
	for _, c := range []struct {
		reply, left string
		want        error
	}{
		{ok + "content-length: 4\r\n\r\nbody", next, nil},
		{ok + "Transfer-Encoding: chunked\r\n\r\nA;x=y\r\nten bytes.\r\n0\r\nTrailer: t\r\n\r\n", next, nil},
		{"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n", next, nil},
		{ok + "Connection: close\r\nContent-Length: 0\r\n\r\n", next, errLastReply},
		{"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n", next, errLastReply},
		{"HTTP/1.0 200 OK\r\nConnection: keep-alive\r\nContent-Length: 0\r\n\r\n", next, nil},
		{ok + "\r\nuntil the close", "", errLastReply},
		{ok + "Content-Length: 40\r\n\r\ncut short", "", io.EOF},
	} {
		r := bufio.NewReader(iotest.OneByteReader(strings.NewReader(c.reply + c.left)))
		err := skipHTTPReply(r)
		if left, _ := io.ReadAll(r); !errors.Is(err, c.want) || string(left) != c.left {
			t.Errorf("%q: %v with %q left, want %v", c.reply, err, left, c.want)
		}
	}
	for _, reply := range []string{"-ERR\r\n", "HTTP/1.1 \r\n", ok + "Content-Length: x\r\n\r\n", ok + "Transfer-Encoding: chunked\r\n\r\n-1\r\n"} {
		if err := skipHTTPReply(bufio.NewReader(strings.NewReader(reply))); err == nil || hungUp(err) {
			t.Errorf("%q: %v, want a refusal", reply, err)
		}
	}
}
