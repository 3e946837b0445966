package loadgen

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
)

// errLastReply comes with a good reply after which the server will close the connection.
var errLastReply = errors.New("the server is closing the connection")

// ordered is a session of any protocol that answers requests in the order they were sent.
type ordered struct {
	conn      net.Conn
	replies   *bufio.Reader
	request   []byte
	skipReply func(*bufio.Reader) error
	answered  uint64
}

func newOrdered(conn net.Conn, request string, skipReply func(*bufio.Reader) error) *ordered {
	return &ordered{conn: conn, replies: bufio.NewReaderSize(conn, 32<<10), request: []byte(request), skipReply: skipReply}
}

func (o *ordered) send() error {
	_, err := o.conn.Write(o.request)
	return err
}

func (o *ordered) receive() (uint64, error) {
	o.answered++
	return o.answered - 1, o.skipReply(o.replies)
}

func refusal(reply []byte) error {
	return fmt.Errorf("the server answered %.200q", bytes.TrimSpace(reply))
}

func openBench(conn net.Conn, _ *Target) (session, error) {
	return newOrdered(conn, "request\n", func(r *bufio.Reader) error {
		line, err := r.ReadSlice('\n')
		if err == nil && string(line) != "done\n" {
			return refusal(line)
		}
		return err
	}), nil
}

func openRedis(conn net.Conn, t *Target) (session, error) {
	return newOrdered(conn, t.request+"\r\n", skipRedisReply), nil
}

func skipRedisReply(r *bufio.Reader) error {
	for values := 1; values > 0; values-- {
		line, err := r.ReadSlice('\n')
		if err != nil {
			return err
		}
		if line[0] == '+' || line[0] == ':' {
			continue
		}
		size, err := strconv.Atoi(string(bytes.TrimSpace(line[1:])))
		switch {
		case err != nil || line[0] != '*' && line[0] != '$':
			return refusal(line)
		case size < 0: // nil
		case line[0] == '*':
			values += size
		default:
			if _, err := r.Discard(size + len("\r\n")); err != nil {
				return err
			}
		}
	}
	return nil
}

func openMemcached(conn net.Conn, t *Target) (session, error) {
	return newOrdered(conn, t.request+"\r\n", skipMemcachedReply), nil
}

// skipMemcachedReply reads the answer to a get: any number of "VALUE key flags size" with their data.
func skipMemcachedReply(r *bufio.Reader) error {
	for {
		line, err := r.ReadSlice('\n')
		if err != nil || string(line) == "END\r\n" {
			return err
		}
		fields := bytes.Fields(line)
		if len(fields) < 4 || string(fields[0]) != "VALUE" {
			return refusal(line)
		}
		size, err := strconv.Atoi(string(fields[3]))
		if err != nil {
			return refusal(line)
		}
		if _, err := r.Discard(size + len("\r\n")); err != nil {
			return err
		}
	}
}

// openPostgres logs in without a password and sends simple queries.
func openPostgres(conn net.Conn, t *Target) (session, error) {
	const version3 = "\x00\x03\x00\x00"
	sized := func(body string) string {
		return string(binary.BigEndian.AppendUint32(nil, uint32(len(body)+4))) + body
	}
	user := cmp.Or(t.url.User.Username(), "postgres")
	database := cmp.Or(strings.TrimPrefix(t.url.Path, "/"), user)
	if _, err := io.WriteString(conn, sized(version3+"user\x00"+user+"\x00database\x00"+database+"\x00\x00")); err != nil {
		return nil, err
	}
	s := newOrdered(conn, "Q"+sized(t.request+"\x00"), skipPostgresReply)
	return s, skipPostgresReply(s.replies)
}

// skipPostgresReply reads messages up to ReadyForQuery.
func skipPostgresReply(r *bufio.Reader) error {
	const headerSize, authenticationOKSize = 5, 9
	for {
		header, err := r.Peek(headerSize)
		if err != nil {
			return err
		}
		kind, size := header[0], 1+int(binary.BigEndian.Uint32(header[1:]))
		if kind == 'E' || kind == 'R' {
			message, err := r.Peek(min(max(size, authenticationOKSize), r.Size()))
			switch {
			case err != nil:
				return err
			case kind == 'E':
				return refusal(bytes.ReplaceAll(message[headerSize:], []byte{0}, []byte{' '}))
			case binary.BigEndian.Uint32(message[headerSize:]) != 0:
				return errors.New("the server wants a password: let it trust 127.0.0.1 in pg_hba.conf")
			}
		}
		if _, err := r.Discard(size); err != nil || kind == 'Z' {
			return err
		}
	}
}
